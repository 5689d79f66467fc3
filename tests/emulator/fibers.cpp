// A block's threads are fibers, which run until they meet at a barrier or a warp operation. Blocks,
// warps and lanes take their turns in a seeded random order, so that code which leans on an order
// that CUDA does not promise goes wrong.
#include "fibers.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

namespace emulator {
namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK = 64 << 10;

enum class State { Ready, AtExchange, AtBarrier, Done };

struct Fiber {
  jmp_buf resume;
  bool started;
  State state;
  const char* operation;
  unsigned long long value;
};

Fiber fibers[MOST_THREADS];
jmp_buf scheduler;
unsigned long long exchanged[WARP];
unsigned barrier_votes;
Runtime runtime;
const Launch* volatile running;
std::minstd_rand turns;

void pause(State state) {
  Fiber& self = fibers[runtime.thread.x];
  self.state = state;
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    running->entry->run(&runtime, running->arguments);
    pause(State::Done);
  }
}

const unsigned long long* exchange(const char* operation, unsigned mask, unsigned long long value) {
  if (mask != ~0u) fail("a warp operation names only some lanes");
  fibers[runtime.thread.x].operation = operation;
  fibers[runtime.thread.x].value = value;
  pause(State::AtExchange);
  return exchanged;
}

unsigned barrier(bool vote) {
  fibers[runtime.thread.x].value = vote;
  pause(State::AtBarrier);
  return barrier_votes;
}

// swapcontext makes a system call at every switch, so it only starts a fiber.
__attribute__((noinline)) void resume(unsigned thread) {
  runtime.thread.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[runtime.thread.x];
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = map_guarded(STACK, 16);
  context.uc_stack.ss_size = STACK;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

// Runs a warp until its lanes are at a barrier or done.
void run_warp(unsigned first) {
  Fiber* lanes = fibers + first;
  for (;;) {
    unsigned start = turns(), stride = start >> 8 | 1, meeting = 0;
    for (unsigned turn = 0; turn < WARP; turn++) {
      unsigned lane = (start + turn * stride) % WARP;
      if (lanes[lane].state != State::Done) resume(first + lane);
      meeting += lanes[lane].state == State::AtExchange;
    }
    if (meeting == 0) return;
    if (meeting != WARP) fail("only some lanes reached a warp operation");
    for (unsigned lane = 0; lane < WARP; lane++) {
      const char *own = lanes[lane].operation, *other = lanes[0].operation;
      if (own != other && strcmp(own, other)) fail("lanes are at different warp operations");
      exchanged[lane] = lanes[lane].value;
    }
  }
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), turns);
  return order;
}

void run_block(unsigned threads) {
  for (unsigned thread = 0; thread < threads; thread++) fibers[thread].state = State::Ready;
  for (;;) {
    for (unsigned warp : shuffled(threads / WARP)) run_warp(warp * WARP);
    unsigned waiting = 0;
    barrier_votes = 0;
    for (unsigned thread = 0; thread < threads; thread++) {
      if (fibers[thread].state != State::AtBarrier) continue;
      waiting++;
      barrier_votes += fibers[thread].value;
    }
    if (waiting == 0) return;
    if (waiting != threads) fail("only some threads reached a barrier");
  }
}

struct sigaction earlier_handlers[NSIG];

void on_fault(int signal) {
  if (running) fail(signal == SIGSEGV ? "a stray access" : "a misaligned, out-of-range or bad use");
  sigaction(signal, &earlier_handlers[signal], nullptr);
}

bool catch_faults() {
  struct sigaction action = {};
  action.sa_handler = on_fault;
  action.sa_flags = SA_ONSTACK;
  for (int signal : {SIGSEGV, SIGILL, SIGTRAP, SIGFPE}) {
    sigaction(signal, &action, &earlier_handlers[signal]);
  }
  return true;
}

const size_t PAGE = sysconf(_SC_PAGESIZE);

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

void run(const Launch& launch) {
  [[maybe_unused]] static bool catching = catch_faults();
  const char* seed = getenv("EMULATOR_SEED");
  turns.seed(launch.blocks + (seed ? atoi(seed) : 0));
  unsigned char* shared = map_guarded(launch.shared_bytes, 16);
  runtime = {{}, {}, {launch.threads, 1, 1}, {launch.blocks, 1, 1}, shared, exchange, barrier};
  running = &launch;
  for (unsigned block : shuffled(launch.blocks)) {
    runtime.block.x = block;
    memset(shared, POISON, launch.shared_bytes);
    std::fill(launch.entry->shared_begin, launch.entry->shared_end, POISON);
    run_block(launch.threads);
  }
  running = nullptr;
  unmap_guarded(shared, launch.shared_bytes);
}

unsigned char* map_guarded(size_t size, size_t alignment) {
  size_t usable = round_up(size, PAGE);
  void* mapped = mmap(nullptr, usable + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail("the host is out of memory");
  auto* start = static_cast<unsigned char*>(mapped) + PAGE;
  mprotect(start, usable, PROT_READ | PROT_WRITE);
  memset(start, POISON, usable);
  return start + usable - round_up(size, alignment);
}

void unmap_guarded(void* start, size_t size) {
  size_t page = reinterpret_cast<size_t>(start) / PAGE * PAGE;
  munmap(reinterpret_cast<void*>(page - PAGE), round_up(size, PAGE) + 2 * PAGE);
}

void fail(const char* what) {
  fprintf(stderr, "emulator: %s", what);
  if (running) {
    fprintf(stderr, " in %s, block %u, thread %u", running->name, runtime.block.x,
            runtime.thread.x);
  }
  fprintf(stderr, "\n");
  abort();
}

}  // namespace emulator
