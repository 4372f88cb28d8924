#pragma once

#include "ops/parts.h"

namespace amp_kit {
namespace {

// Moves an fp32 average toward a weight in any format, unless the weight's last step was skipped.
// The columns are the average and the weight's two buffers. A row whose settings are 1 is copied.
struct Follow : SumsParts {
  struct Args {
    const double* skips_in_a_row;  // null if no optimizer trains the weights
    double rate;
  };
  static constexpr const char* kName = "follow";
  static constexpr int kColumns = 3;
  static constexpr bool kHasResult = false;
  PlainColumn average;
  Column weight;
  float rate;

  AMP_INLINE Follow(const Args& args, const Row<kColumns>& row)
      : average(row, 0), weight(row, 1), rate(row.settings ? 1.0f : float(args.rate)) {
    if (args.skips_in_a_row && *args.skips_in_a_row != 0) rate = 0;
  }

  template <class L>
  AMP_INLINE double span(i64 begin, i64 end, i64 stride) const {
    if (rate == 0) return 0;
    for (i64 i = begin; i < end; i += stride) {
      const auto x = weight.load<L>(i), old = average.load<L>(i);
      // An infinite weight, as in a mask, must not turn into NaN.
      const auto between = L::select(x == old, old, old + (x - old) * rate);
      average.store<L>(i, rate == 1 ? x : between);
    }
    return 0;
  }

  AMP_INLINE void finish(double) const {}
};

}  // namespace
}  // namespace amp_kit
