// As much of CUDA C++ as kernels.cu uses, on the host. Blocks run one after another.
#pragma once

namespace emulation {

// fibers.cpp is the fast one of these two schedulers, and threads.cpp the one for sanitizers.
void run_block(void (*body)());  // returns when all of its threads have
unsigned thread_index();
void wait_for_warp();
void wait_for_block();

constexpr unsigned kThreads = AMP_THREADS, kWarp = 32;
inline unsigned block_index;
inline long long formats;  // a constant in each real program

struct Index {
  unsigned x;
};

}  // namespace emulation

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define threadIdx (emulation::Index{emulation::thread_index()})
#define blockIdx (emulation::Index{emulation::block_index})

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __syncthreads() { emulation::wait_for_block(); }

// Blocks run one after another, so nothing here needs ordering.
inline void __threadfence() {}

inline unsigned atomicInc(unsigned* address, unsigned last) {
  const unsigned old = *address;
  *address = old >= last ? 0 : old + 1;
  return old;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

// What each thread of the warp has offered.
template <class T>
const T* exchange(T value) {
  using namespace emulation;
  // Two sets in turn, so that the next exchange cannot overwrite what a slower lane has yet to
  // read.
  static T offered[2][kThreads];
  static bool turns[kThreads];
  const unsigned thread = thread_index();
  T* set = offered[turns[thread] ^= 1];
  set[thread] = value;
  wait_for_warp();
  return set + thread / kWarp * kWarp;
}

inline double __shfl_down_sync(unsigned, double value, unsigned distance) {
  const double* warp = exchange(value);
  const unsigned from = emulation::thread_index() % emulation::kWarp + distance;
  return from < emulation::kWarp ? warp[from] : value;
}

inline unsigned __shfl_xor_sync(unsigned, unsigned value, unsigned flip) {
  return exchange(value)[emulation::thread_index() % emulation::kWarp ^ flip];
}

inline bool __any_sync(unsigned, bool value) {
  const bool* warp = exchange(value);
  for (unsigned lane = 0; lane < emulation::kWarp; ++lane) value |= warp[lane];
  return value;
}
