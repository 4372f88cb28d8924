// What kernels share to form the part that a span returns.
#pragma once

#include "formats.h"

namespace amp_kit {
namespace {

template <class L>
AMP_INLINE double sum_of_lanes(const typename L::F& x) {
  double sum = 0;
  for (int i = 0; i < L::kWidth; ++i) sum += x[i];
  return sum;
}

// Compared as integers, magnitudes keep their order and NaN beats everything.
template <class L>
AMP_INLINE typename L::U larger_magnitude(const typename L::U& top, const typename L::F& x) {
  return L::larger(top, L::bits(x) & 0x7fffffffu);
}

struct SumsParts {
  static AMP_INLINE double combine(double a, double b) { return a + b; }
};

}  // namespace
}  // namespace amp_kit
