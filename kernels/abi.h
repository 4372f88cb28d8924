// What Python hands to every kernel. amp_kit/ops/abi.py mirrors each layout here.
// No includes, here or in the arithmetic: a CUDA runtime compiler has no standard library.
#pragma once

#if defined(__CUDACC__)
#define AMP_INLINE __device__ __forceinline__
#elif defined(_MSC_VER)
#define AMP_INLINE __forceinline
#else
#define AMP_INLINE inline __attribute__((always_inline))
#endif

namespace amp_kit {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

// A format's code is its place in the list in formats.h, which begins with these three.
enum Code : u32 { kAbsent, kFp32, kFp16, kBf16 };
constexpr int kCodeBits = 4;

// Dense buffers of one shape and layout, so that element i of each belongs together. A table of
// rows is built once. Each launch supplies the formats, and the address of every first column.
template <int Columns>
struct Row {
  i64 size;
  i64 formats;   // a code for each column, the first in the lowest bits
  i64 index;     // where the row's result goes
  i64 settings;  // where its group's numbers begin
  void* data[Columns];

  AMP_INLINE u32 format(int column) const { return u32(formats >> (kCodeBits * column)) & 15; }
};

// A setting. One that lives on the device is read there, so a CUDA graph sees it change.
struct Number {
  double value;
  const float* on_device;

  AMP_INLINE double get() const { return on_device ? *on_device : value; }
};

// The places in a step's verdict, which is a vector of doubles.
enum Verdict { kFactor, kSkip, kNorm, kScale, kNextScale, kLastApplied, kSkipsInAll };

template <class... Each>
struct List {};

}  // namespace amp_kit
