// The threads of a block take turns on one host thread. Each runs until it waits or ends.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include "device.h"

namespace emulation {
namespace {

struct Fiber {
  jmp_buf place;
  bool started, ended;
  alignas(16) char stack[64 * 1024];
};

struct Barrier {
  unsigned arrived, openings;
};

Fiber fibers[kThreads];
Barrier of_warp[kThreads / kWarp], of_block;
bool progress;
jmp_buf scheduler;
unsigned current;
void (*block_body)();

// Not swapcontext, which makes a system call each time.
void yield() {
  if (!_setjmp(fibers[current].place)) _longjmp(scheduler, 1);
}

void wait_at(Barrier& barrier, unsigned threads) {
  const unsigned before = barrier.openings;
  progress = true;
  if (++barrier.arrived == threads) barrier = {0, before + 1};
  while (barrier.openings == before) yield();
}

void fiber_main() {
  for (;; yield()) {
    block_body();
    fibers[current].ended = progress = true;
  }
}

void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = sizeof fiber.stack;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

}  // namespace

void run_block(void (*body)()) {
  block_body = body;
  for (Fiber& fiber : fibers) fiber.ended = false;
  for (unsigned ended = 0; ended < kThreads;) {
    progress = false;
    for (current = 0; current < kThreads; ++current) {
      if (fibers[current].ended) continue;
      resume(fibers[current]);
      ended += fibers[current].ended;
    }
    if (!progress) abort();  // some wait for threads that will never come
  }
}

unsigned thread_index() { return current; }
void wait_for_warp() { wait_at(of_warp[current / kWarp], kWarp); }
void wait_for_block() { wait_at(of_block, kThreads); }

}  // namespace emulation
