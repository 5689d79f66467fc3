// Stands in for libcuda, as a strict T4. Memory starts poisoned and ends at a guard page. Work on a
// stream is put off until something waits for it, so a missing wait or an early free shows. What
// the real driver would let pass by luck, such as the default stream, ends the process.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "fibers.h"

using emulator::fail;

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500, NOT_READY = 600 };

constexpr size_t MEMORY = size_t(16) << 30;
constexpr unsigned SHARED_MEMORY = 64 << 10;

struct Stream {
  std::deque<std::function<void()>> work;
  size_t done = 0;

  size_t enqueued() const { return done + work.size(); }
  void run_until(size_t count) {
    while (done < count) {
      auto step = std::move(work.front());
      work.pop_front();
      done++;
      step();
    }
  }
};

struct Event {
  Stream* stream = nullptr;
  size_t position = 0;
  bool asked = false;

  void wait() const {
    if (stream) stream->run_until(position);
  }
};

struct Function {
  std::string name;
  const emulator::Entry* entry;
};

struct Ranges : std::map<char*, size_t> {
  void require(const void* start, size_t size, const char* complaint) const {
    char* first = static_cast<char*>(const_cast<void*>(start));
    auto after = upper_bound(first);
    if (after == begin() || first + size > prev(after)->first + prev(after)->second) {
      fail(complaint);
    }
  }
};

// Never destroyed: the product's threads may still call in while the process exits.
std::mutex& driver_lock = *new std::mutex;
Ranges &device_memory = *new Ranges, &pinned_memory = *new Ranges;
size_t allocated = 0;
thread_local int contexts_entered = 0;

struct Call : std::lock_guard<std::mutex> {
  Call() : lock_guard(driver_lock) {
    if (!contexts_entered) fail("a call without a context");
  }
};

Status enqueue(Stream* stream, std::function<void()> work) {
  Call call;
  if (!stream) fail("work on the default stream");
  stream->work.push_back(std::move(work));
  return SUCCESS;
}

Status copy(void* to, const Ranges& to_kind, const void* from, const Ranges& from_kind, size_t size,
            Stream* stream) {
  return enqueue(stream, [=, &to_kind, &from_kind] {
    to_kind.require(to, size, "a copy to memory that is freed, too short or not pinned");
    from_kind.require(from, size, "a copy from memory that is freed, too short or not pinned");
    memcpy(to, from, size);
  });
}

}  // namespace

extern "C" {

Status cuInit(unsigned) { return SUCCESS; }
Status cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
Status cuGetErrorString(int, const char** text) { return *text = "emulated failure", SUCCESS; }
Status cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
Status cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
Status cuDeviceGetName(char* name, int size, int) {
  return strncpy(name, "emulator", size), SUCCESS;
}
Status cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = MEMORY, SUCCESS; }

Status cuDeviceGetAttribute(int* value, int attribute, int) {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_OPT_IN = 97, POOLS = 115 };
  // Few multiprocessors keep the grids that are sized by them quick to emulate.
  const std::map<int, int> known = {{MULTIPROCESSORS, 2},
                                    {MAJOR, 7},
                                    {MINOR, 5},
                                    {SHARED_OPT_IN, SHARED_MEMORY},
                                    {POOLS, !getenv("EMULATOR_NO_POOLS")}};
  return known.count(attribute) ? (*value = known.at(attribute), SUCCESS) : INVALID_VALUE;
}

Status cuDevicePrimaryCtxRetain(void** context, int) { return *context = &allocated, SUCCESS; }
Status cuCtxPushCurrent_v2(void*) { return contexts_entered++, SUCCESS; }
Status cuCtxPopCurrent_v2(void**) { return contexts_entered--, SUCCESS; }

Status cuStreamCreate(Stream** stream, unsigned) {
  Call call;
  return *stream = new Stream, SUCCESS;
}
Status cuStreamSynchronize(Stream* stream) {
  Call call;
  return stream->run_until(stream->enqueued()), SUCCESS;
}
Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return enqueue(stream, [recorded = *event] { recorded.wait(); });
}

Status cuEventCreate(Event** event, unsigned) {
  Call call;
  return *event = new Event, SUCCESS;
}
Status cuEventRecord(Event* event, Stream* stream) {
  Call call;
  return *event = {stream, stream->enqueued(), false}, SUCCESS;
}
Status cuEventSynchronize(Event* event) {
  Call call;
  return event->wait(), SUCCESS;
}
Status cuEventQuery(Event* event) {
  Call call;
  bool pending = event->stream && event->stream->done < event->position;
  if (pending && !event->asked) return event->asked = true, NOT_READY;
  return event->wait(), SUCCESS;
}

Status cuMemAlloc_v2(char** address, size_t size) {
  Call call;
  if (size > MEMORY - allocated) return OUT_OF_MEMORY;
  allocated += size;
  *address = reinterpret_cast<char*>(emulator::map_guarded(size, 32));
  return device_memory[*address] = size, SUCCESS;
}
Status cuMemFree_v2(char* address) {
  Call call;
  auto freed = device_memory.extract(address);
  if (!freed) fail("a free of what was not allocated");
  allocated -= freed.mapped();
  return emulator::unmap_guarded(address, freed.mapped()), SUCCESS;
}
Status cuMemGetAddressRange_v2(char** start, size_t* size, char* address) {
  Call call;
  auto found = device_memory.upper_bound(address);
  if (found == device_memory.begin()) return NOT_FOUND;
  --found, *start = found->first, *size = found->second;
  return address < *start + *size ? SUCCESS : NOT_FOUND;
}
Status cuMemPoolCreate(void** pool, const void*) { return *pool = &device_memory, SUCCESS; }
Status cuMemPoolSetAttribute(void*, int, void*) { return SUCCESS; }
Status cuMemPoolTrimTo(void*, size_t) { return SUCCESS; }
Status cuMemAllocFromPoolAsync(char** address, size_t size, void*, Stream*) {
  return cuMemAlloc_v2(address, size);
}
Status cuMemFreeAsync(char* address, Stream* stream) {
  return cuStreamSynchronize(stream), cuMemFree_v2(address);
}
Status cuMemHostRegister_v2(char* address, size_t size, unsigned) {
  Call call;
  return pinned_memory[address] = size, SUCCESS;
}
Status cuMemHostGetDevicePointer_v2(char** on_device, char* address, unsigned) {
  return *on_device = address, SUCCESS;
}

Status cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return copy(to, device_memory, from, pinned_memory, size, stream);
}
Status cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return copy(to, pinned_memory, from, device_memory, size, stream);
}
Status cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return copy(to, device_memory, from, device_memory, size, stream);
}
Status cuMemsetD8Async(void* to, unsigned char byte, size_t size, Stream* stream) {
  return enqueue(stream, [=] {
    device_memory.require(to, size, "a fill of memory that is freed or too short");
    memset(to, byte, size);
  });
}

Status cuModuleLoadData(void** module, const char* image) {
  Call call;
  ssize_t size;
  memcpy(&size, image, sizeof size);
  // The file stays open: the loader would take another module at the same path for this one.
  int file = memfd_create("module", MFD_CLOEXEC);
  if (write(file, image + sizeof size, size) != size) return INVALID_VALUE;
  std::string path = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file);
  if (!(*module = dlopen(path.c_str(), RTLD_NOW))) fail(dlerror());
  return SUCCESS;
}
Status cuModuleGetFunction(Function** function, void* module, const char* name) {
  void* entry = dlsym(module, (std::string(name) + "_entry").c_str());
  if (!entry) return NOT_FOUND;
  return *function = new Function{name, static_cast<emulator::Entry*>(entry)}, SUCCESS;
}
Status cuFuncGetAttribute(int* value, int, Function*) { return *value = 0, SUCCESS; }
Status cuFuncSetAttribute(Function*, int, int) { return SUCCESS; }

Status cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                      unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Stream* stream, char** parameters, void**) {
  bool one_dimension = grid_y * grid_z * block_y * block_z == 1;
  bool whole_warps = threads && threads % 32 == 0 && threads <= 1024;
  size_t size = function->entry->argument_size;
  if (!one_dimension || !whole_warps || int(blocks) <= 0 || shared_bytes > SHARED_MEMORY ||
      size > 4096) {
    return INVALID_VALUE;
  }
  return enqueue(stream, [=, arguments = std::vector<char>(*parameters, *parameters + size)] {
    emulator::run(
        {function->name.c_str(), function->entry, blocks, threads, shared_bytes, arguments.data()});
  });
}
}
