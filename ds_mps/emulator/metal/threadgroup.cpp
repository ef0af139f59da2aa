// Runs the threads of one threadgroup as coroutines, for kernels whose threads wait for each other.
//
// Each SIMD group runs alone as far as the next barrier, the last one first. So a kernel that lacks a barrier
// reads threadgroup memory that has not been written yet.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <mutex>

namespace {

constexpr int kSimdWidth = 32, kMostThreads = 1024, kStackBytes = 1 << 16;
enum Stop { kEnd, kBarrier, kExchange };

// A ucontext only gets a stack started. Switching with it would cost a system call each time.
struct Thread {
  jmp_buf context;
  Stop stop;
  char stack[kStackBytes];
};

std::mutex queue;  // Python's threads may launch at the same time.
std::unique_ptr<Thread> threads[kMostThreads];
jmp_buf scheduler;
void (*body)(void*, unsigned);
void* launch;
int current, group_size;
float offered[kMostThreads], exchanged[kSimdWidth];

void stop_at(Stop stop) {
  threads[current]->stop = stop;
  if (!_setjmp(threads[current]->context)) _longjmp(scheduler, 1);
}

void run_forever() {
  for (;;) {
    body(launch, current);
    stop_at(kEnd);
  }
}

[[gnu::noinline]] Stop resume(int index) {
  current = index;
  if (_setjmp(scheduler)) return threads[current]->stop;
  if (threads[current]) _longjmp(threads[current]->context, 1);
  threads[current].reset(new Thread);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = threads[current]->stack, .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&start, run_forever, 0);
  setcontext(&start);
  __builtin_unreachable();
}

// Where the SIMD group ends up, or kExchange if its threads part ways.
Stop advance(int first) {
  for (int end = std::min(first + kSimdWidth, group_size);;) {
    Stop stop = resume(end - 1);
    for (int index = end - 1; index-- > first;)
      if (resume(index) != stop) return kExchange;
    if (stop != kExchange) return stop;
    std::copy(offered + first, offered + end, exchanged);
  }
}

bool run_group() {
  for (int last = (group_size - 1) / kSimdWidth * kSimdWidth;;) {
    Stop stop = advance(last);
    if (stop == kExchange) return false;
    for (int first = last - kSimdWidth; first >= 0; first -= kSimdWidth)
      if (advance(first) != stop) return false;
    if (stop == kEnd) return true;
  }
}

}  // namespace

extern "C" void shim_barrier() { stop_at(kBarrier); }

// Gives each thread the values of its whole SIMD group, and returns how many there are.
extern "C" int shim_exchange(float value, const float** values) {
  offered[current] = value;
  stop_at(kExchange);
  *values = exchanged;
  return std::min(kSimdWidth, group_size - current / kSimdWidth * kSimdWidth);
}

// False if some threads wait for others that never come.
extern "C" bool shim_run_group(void (*thread)(void*, unsigned), void* argument, unsigned size) {
  std::lock_guard lock(queue);
  body = thread, launch = argument, group_size = size;
  if (run_group()) return true;
  for (auto& each : threads) each.reset();
  return false;
}
