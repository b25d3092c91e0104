// Runs a kernel's threads as fibers, block by block, and checks every memory access.
//
// Kernels are compiled with g++'s sanitizer instrumentation, whose hooks are defined here. They report an
// access outside the launch's arrays, a read of uninitialised shared memory, and a data race: two threads
// accessing one address, one of them writing, with no barrier between. Races are detected from barriers, not
// results, so detection does not depend on the order in which the fibers are scheduled.
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

using u64 = unsigned long long;

// The fields up to `writable` are set by compiler.py.
struct Region {
  char* start;
  u64 size, item_size, shared, writable;
  struct History* histories;
};

struct Launch {
  void (*entry)(u64*);
  u64* arguments;
  Region* regions;
  u64 n_regions, grid, threads, first_block;
  char* dynamic_shared;
  u64 n_atomics;
  char error[200];
};

struct AccessRecord {
  unsigned thread, epoch;
};

struct History {
  AccessRecord read, write, atomic;
};

namespace {

enum State { READY, AT_EXCHANGE, AT_BARRIER, DONE };
enum Access { READ, WRITE, ATOMIC };

constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 16;
constexpr unsigned MULTIPLE_THREADS = ~0u;

struct Fiber {
  jmp_buf start_point, resume_point;
  char* stack;
  State state;
  int line;
} fibers[MAX_THREADS];

Launch* launch;
jmp_buf scheduler, failure;
unsigned thread, block;
unsigned epoch, block_start_epoch;  // an epoch ends at every barrier, and with every block
u64 sent_values[32], received_values[32];

[[noreturn]] void abort_launch(const char* message) {
  snprintf(launch->error, sizeof launch->error, "%s (block %u, thread %u)", message, block, thread);
  _longjmp(failure, 1);
}

void suspend_fiber(State state, int line) {
  fibers[thread].state = state, fibers[thread].line = line;
  if (!_setjmp(fibers[thread].resume_point)) _longjmp(scheduler, 1);
}

// Saves start_point and returns to the scheduler. Each thread with this index starts by jumping to start_point.
void run_fiber() {
  if (_setjmp(fibers[thread].start_point)) {
    launch->entry(launch->arguments);
    fibers[thread].state = DONE;
  }
  _longjmp(scheduler, 1);
}

void create_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[thread].stack = static_cast<char*>(malloc(STACK_BYTES));
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume_fiber() {
  Fiber& fiber = fibers[thread];
  if (!_setjmp(scheduler)) _longjmp(fiber.state == READY ? fiber.start_point : fiber.resume_point, 1);
}

bool is_converged(const Fiber& a, const Fiber& b) {
  return a.state == b.state && (a.state == DONE || a.line == b.line);
}

void run_warp(unsigned first) {
  do {
    for (int lane = 0; lane < 32; ++lane) received_values[lane] = sent_values[lane];
    for (thread = first; thread < first + 32; ++thread) {
      resume_fiber();
      if (!is_converged(fibers[thread], fibers[first]))
        abort_launch("divergence: lanes wait at different lines");
    }
  } while (fibers[first].state == AT_EXCHANGE);
}

void run_block() {
  block_start_epoch = epoch + 1;
  for (unsigned i = 0; i < launch->threads; ++i) fibers[i].state = READY;
  do {
    ++epoch;
    for (unsigned first = 0; first < launch->threads; first += 32) {
      run_warp(first);
      if (!is_converged(fibers[first], fibers[0]))
        abort_launch("divergence: a block's warps wait at different barriers");
    }
  } while (fibers[0].state != DONE);
}

// Global memory accesses of different blocks are never ordered.
bool is_unordered(AccessRecord record, const Region& region) {
  return record.epoch == epoch || (!region.shared && record.epoch && record.epoch < block_start_epoch);
}

void check_access(History& history, const Region& region, Access access) {
  const unsigned thread_id = block * MAX_THREADS + thread;
  const auto is_conflicting = [&](AccessRecord record) {
    return record.thread != thread_id && is_unordered(record, region);
  };
  if (is_conflicting(history.write) || (access != READ && is_conflicting(history.read)) ||
      (access != ATOMIC && is_conflicting(history.atomic)))
    abort_launch(region.shared ? "race in shared memory" : "race in global memory");
  if (region.shared && access != WRITE && history.write.epoch < block_start_epoch)
    abort_launch("uninitialised shared memory");
  AccessRecord& last_access = access == READ ? history.read : access == WRITE ? history.write : history.atomic;
  if (is_conflicting(last_access)) last_access.thread = MULTIPLE_THREADS;
  else last_access = {thread_id, epoch};
}

void record_access(void* address, u64 size, Access access) {
  if (u64(static_cast<char*>(address) - fibers[thread].stack) < STACK_BYTES) return;
  for (Region* region = launch->regions; region < launch->regions + launch->n_regions; ++region) {
    const u64 offset = static_cast<char*>(address) - region->start;
    if (offset >= region->size || offset + size > region->size) continue;
    if (!region->writable && access != READ) abort_launch("write to a const array");
    if (region->writable)
      for (u64 item = offset / region->item_size; item * region->item_size < offset + size; ++item)
        check_access(region->histories[item], *region, access);
    return;
  }
  abort_launch("access out of bounds");
}

}  // namespace

extern "C" {

void emulated_launch(Launch* parameters) {
  launch = parameters, epoch = 0;
  for (thread = 0; thread < launch->threads; ++thread)
    if (!fibers[thread].stack) create_fiber();
  for (Region* region = launch->regions; region < launch->regions + launch->n_regions; ++region)
    if (region->writable)
      region->histories = static_cast<History*>(calloc(region->size / region->item_size + 1, sizeof(History)));
  if (!_setjmp(failure))
    for (block = launch->first_block; block < launch->grid; ++block) run_block();
  for (u64 i = 0; i < launch->n_regions; ++i) free(launch->regions[i].histories);
}

unsigned emulated_thread() { return thread; }
unsigned emulated_block() { return block; }
unsigned emulated_grid() { return launch->grid; }
void* emulated_dynamic_shared() { return launch->dynamic_shared; }
void emulated_barrier(int line) { suspend_fiber(AT_BARRIER, line); }

const u64* emulated_exchange(unsigned mask, u64 value, int line) {
  if (mask != ~0u) abort_launch("only whole warps are emulated");
  sent_values[thread % 32] = value;
  suspend_fiber(AT_EXCHANGE, line);
  return received_values;
}

void emulated_atomic(void* address, unsigned long size) {
  ++launch->n_atomics;
  record_access(address, size, ATOMIC);
}

#define HOOKS(size)                                                     \
  void __tsan_read##size(void* address) { record_access(address, size, READ); } \
  void __tsan_write##size(void* address) { record_access(address, size, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, unsigned long size) { record_access(address, size, READ); }
void __tsan_write_range(void* address, unsigned long size) { record_access(address, size, WRITE); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1() { abort_launch("misaligned access"); }
void __ubsan_handle_out_of_bounds() { abort_launch("index out of bounds"); }
void __ubsan_handle_shift_out_of_bounds() { abort_launch("shift out of range"); }
void __ubsan_handle_add_overflow() { abort_launch("integer overflow"); }
void __ubsan_handle_sub_overflow() { abort_launch("integer overflow"); }
void __ubsan_handle_mul_overflow() { abort_launch("integer overflow"); }
void __ubsan_handle_negate_overflow() { abort_launch("integer overflow"); }
void __ubsan_handle_divrem_overflow() { abort_launch("integer overflow"); }
}
