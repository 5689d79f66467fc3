// Stands in for libcuda, as a strict T4. Memory starts poisoned and ends at a guard page. Work on a
// stream is put off until something waits for it, so a missing wait or an early free shows. What
// the real driver would let pass by luck, such as the default stream, ends the process.
// Tests make it fail, and ask what it holds, through the `emulator_` functions.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "fibers.h"

using emulator::fail;

namespace {

enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700
};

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
  bool has(const void* start, size_t size) const {
    char* first = static_cast<char*>(const_cast<void*>(start));
    auto after = upper_bound(first);
    return after != begin() && first + size <= prev(after)->first + prev(after)->second;
  }
};

// What is freed stays reserved until the pool is trimmed.
struct Pool {
  size_t most, used = 0, reserved = 0, reserved_peak = 0;
};

// Never destroyed: the product's threads may still call in while the process exits.
std::mutex& driver_lock = *new std::mutex;
Ranges &device_memory = *new Ranges, &pinned_memory = *new Ranges;
auto& pool_of = *new std::map<char*, Pool*>;
size_t taken = 0, taken_by_others = 0;
thread_local int contexts_entered = 0;

size_t calls_until_fault = 0;
Status fault = SUCCESS, lost = SUCCESS;

struct Call : std::lock_guard<std::mutex> {
  Call() : lock_guard(driver_lock) {
    if (!contexts_entered) fail("a call without a context");
  }
};

// Called by each allocation, copy and launch.
Status next_fault() {
  if (lost || !calls_until_fault || --calls_until_fault) return lost;
  if (fault == ILLEGAL_ADDRESS) lost = fault;
  return fault;
}

size_t free_on_card() { return MEMORY - std::min(MEMORY, taken + taken_by_others); }

// Kernels reach pinned memory too.
void require(const void* start, size_t size, bool must_be_pinned) {
  if (pinned_memory.has(start, size) || (!must_be_pinned && device_memory.has(start, size))) return;
  fail("a copy or fill of memory that is freed, too short or not pinned");
}

Status enqueue(Stream* stream, std::function<void()> work, bool can_fail = true) {
  Call call;
  if (!stream) fail("work on the default stream");
  if (Status status = can_fail ? next_fault() : lost) return status;
  stream->work.push_back(std::move(work));
  return SUCCESS;
}

enum class Pinned { Neither, Source, Target };

Status copy(void* to, const void* from, size_t size, Pinned pinned, Stream* stream) {
  return enqueue(stream, [=] {
    require(to, size, pinned == Pinned::Target);
    require(from, size, pinned == Pinned::Source);
    memcpy(to, from, size);
  });
}

Status allocate(char** address, size_t size, Pool* pool) {
  Call call;
  if (Status status = next_fault()) return status;
  size_t growth = pool ? std::max(pool->used + size, pool->reserved) - pool->reserved : size;
  if (growth > free_on_card() || (pool && pool->used + size > pool->most)) return OUT_OF_MEMORY;
  taken += growth;
  *address = reinterpret_cast<char*>(emulator::map_guarded(size, 32));
  if (pool) {
    pool_of[*address] = pool;
    pool->used += size;
    pool->reserved_peak = std::max(pool->reserved_peak, pool->reserved += growth);
  }
  return device_memory[*address] = size, SUCCESS;
}

}  // namespace

extern "C" {

// Makes the allocation, copy or launch that is `calls` from now fail with `status`, and returns how
// many were left before the last such fault. An illegal address loses the context.
size_t emulator_fail_after(size_t calls, Status status) {
  std::lock_guard<std::mutex> lock(driver_lock);
  return fault = status, std::exchange(calls_until_fault, calls);
}

// Lets another program hold all of the card but `bytes`.
void emulator_leave_free(size_t bytes) {
  std::lock_guard<std::mutex> lock(driver_lock);
  taken_by_others = MEMORY - std::min(MEMORY, taken + bytes);
}

// The allocations and pinned blocks that are alive.
size_t emulator_blocks() {
  std::lock_guard<std::mutex> lock(driver_lock);
  return device_memory.size() + pinned_memory.size();
}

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

Status cuDevicePrimaryCtxRetain(void** context, int) { return *context = &taken, SUCCESS; }
Status cuCtxPushCurrent_v2(void*) { return contexts_entered++, SUCCESS; }
Status cuCtxPopCurrent_v2(void**) { return contexts_entered--, SUCCESS; }

Status cuStreamCreate(Stream** stream, unsigned) {
  Call call;
  return *stream = new Stream, SUCCESS;
}
Status cuStreamSynchronize(Stream* stream) {
  Call call;
  return lost ? lost : (stream->run_until(stream->enqueued()), SUCCESS);
}
Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return enqueue(
      stream, [recorded = *event] { recorded.wait(); }, false);
}

Status cuEventCreate(Event** event, unsigned) {
  Call call;
  return *event = new Event, SUCCESS;
}
Status cuEventDestroy_v2(Event* event) {
  Call call;
  return delete event, SUCCESS;
}
Status cuEventRecord(Event* event, Stream* stream) {
  Call call;
  return *event = {stream, stream->enqueued(), false}, SUCCESS;
}
Status cuEventSynchronize(Event* event) {
  Call call;
  return lost ? lost : (event->wait(), SUCCESS);
}
Status cuEventQuery(Event* event) {
  Call call;
  if (lost) return lost;
  bool pending = event->stream && event->stream->done < event->position;
  if (pending && !event->asked) return event->asked = true, NOT_READY;
  return event->wait(), SUCCESS;
}

Status cuMemGetInfo_v2(size_t* free, size_t* total) {
  Call call;
  return *free = free_on_card(), *total = MEMORY, lost;
}
Status cuMemAlloc_v2(char** address, size_t size) { return allocate(address, size, nullptr); }
Status cuMemFree_v2(char* address) {
  Call call;
  auto freed = device_memory.extract(address);
  if (!freed) fail("a free of what was not allocated");
  auto pooled = pool_of.extract(address);
  (pooled ? pooled.mapped()->used : taken) -= freed.mapped();
  return emulator::unmap_guarded(address, freed.mapped()), lost;
}
Status cuMemGetAddressRange_v2(char** start, size_t* size, char* address) {
  Call call;
  auto found = device_memory.upper_bound(address);
  if (found == device_memory.begin()) return NOT_FOUND;
  --found, *start = found->first, *size = found->second;
  return address < *start + *size ? SUCCESS : NOT_FOUND;
}

enum { MAX_SIZE_OFFSET = 24, RESERVED = 5, RESERVED_PEAK = 6 };
Status cuMemPoolCreate(Pool** pool, const char* properties) {
  size_t most;
  memcpy(&most, properties + MAX_SIZE_OFFSET, sizeof most);
  return *pool = new Pool{most ? most : MEMORY}, SUCCESS;
}
Status cuMemPoolSetAttribute(Pool* pool, int attribute, void*) {
  Call call;
  if (attribute == RESERVED_PEAK) pool->reserved_peak = 0;
  return SUCCESS;
}
Status cuMemPoolGetAttribute(Pool* pool, int attribute, size_t* value) {
  Call call;
  if (attribute != RESERVED && attribute != RESERVED_PEAK) return INVALID_VALUE;
  return *value = attribute == RESERVED ? pool->reserved : pool->reserved_peak, SUCCESS;
}
Status cuMemPoolTrimTo(Pool* pool, size_t kept) {
  Call call;
  size_t released = pool->reserved - std::clamp(kept, pool->used, pool->reserved);
  return pool->reserved -= released, taken -= released, lost;
}
Status cuMemPoolDestroy(Pool* pool) {
  if (pool->used) fail("a pool is destroyed under its allocations");
  return cuMemPoolTrimTo(pool, 0), delete pool, SUCCESS;
}
Status cuMemAllocFromPoolAsync(char** address, size_t size, Pool* pool, Stream*) {
  return allocate(address, size, pool);
}
Status cuMemFreeAsync(char* address, Stream* stream) {
  return cuStreamSynchronize(stream), cuMemFree_v2(address);
}
Status cuMemHostRegister_v2(char* address, size_t size, unsigned) {
  Call call;
  if (Status status = next_fault()) return status;
  return pinned_memory[address] = size, SUCCESS;
}
Status cuMemHostUnregister(char* address) {
  Call call;
  if (!pinned_memory.erase(address)) fail("an unpinning of what was not pinned");
  return lost;
}
Status cuMemHostGetDevicePointer_v2(char** on_device, char* address, unsigned) {
  return *on_device = address, SUCCESS;
}

Status cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return copy(to, from, size, Pinned::Source, stream);
}
Status cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return copy(to, from, size, Pinned::Target, stream);
}
Status cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return copy(to, from, size, Pinned::Neither, stream);
}
// Only tests call these two, where they stand in for another library.
Status cuMemcpyHtoD_v2(void* to, const void* from, size_t size) {
  Call call;
  require(to, size, false);
  return memcpy(to, from, size), SUCCESS;
}
Status cuMemcpyDtoH_v2(void* to, const void* from, size_t size) {
  Call call;
  require(from, size, false);
  return memcpy(to, from, size), SUCCESS;
}
Status cuMemsetD8Async(void* to, unsigned char byte, size_t size, Stream* stream) {
  return enqueue(stream, [=] {
    require(to, size, false);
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
