#pragma once

#include "ops/parts.h"

namespace amp_kit {
namespace {

// out = a * x + b * y, where y is optional. Scaling and unscaling are this kernel too.
struct Axpby : SumsParts {
  struct Args {
    const float* a;
    const float* b;
    float* nonfinite;  // set to 1 if a result is inf or NaN, and otherwise left alone
  };
  static constexpr const char* kName = "axpby";
  static constexpr int kColumns = 3;
  static constexpr bool kHasResult = true;
  PlainColumn x, y, out;
  float a, b;
  float* nonfinite;

  AMP_INLINE Axpby(const Args& args, const Row<kColumns>& row)
      : x(row, 0), y(row, 1), out(row, 2), a(*args.a), b(*args.b), nonfinite(args.nonfinite) {}

  template <class L>
  AMP_INLINE double span(i64 begin, i64 end, i64 stride) const {
    typename L::U top{};
    for (i64 i = begin; i < end; i += stride) {
      auto result = x.load<L>(i) * a;
      if (y.present()) result = result + y.load<L>(i) * b;
      out.store<L>(i, result);
      top = larger_magnitude<L>(top, result);
    }
    // Zero times inf or NaN is NaN. Test what was stored: the cast itself may overflow.
    return sum_of_lanes<L>(rounded<L>(out.format, L::floats(top)) * 0.0f);
  }

  AMP_INLINE void finish(double total) const {
    if (total != 0) *nonfinite = 1;
  }
};

}  // namespace
}  // namespace amp_kit
