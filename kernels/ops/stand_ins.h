// The launches before and after an optimizer's own step, which works on fp32 stand-ins.
#pragma once

#include "ops/parts.h"

namespace amp_kit {
namespace {

// Scratch memory is freed between steps. So a row holds an offset into it, and a launch the base.
template <int N>
AMP_INLINE PlainColumn based(const Row<N>& row, int column, i64 base) {
  PlainColumn result(row, column);
  result.buffers.first = reinterpret_cast<void*>(reinterpret_cast<i64>(row.data[column]) + base);
  return result;
}

// Makes each gradient true, and gives the stand-in that gradient and the weight's value. The
// columns are the gradient, the weight's two buffers, and the stand-in's gradient and value.
struct Fill : SumsParts {
  struct Args {
    const double* verdict;  // null if the gradients are to stay as they are
    i64 gradients_base, values_base;
  };
  static constexpr const char* kName = "fill";
  static constexpr int kColumns = 5;
  static constexpr bool kHasResult = false;
  PlainColumn gradient, wide_gradient, value;
  Column weight;
  float factor;

  AMP_INLINE Fill(const Args& args, const Row<kColumns>& row)
      : gradient(row, 0),
        wide_gradient(based(row, 3, args.gradients_base)),
        value(based(row, 4, args.values_base)),
        weight(row, 1),
        factor(args.verdict ? float(args.verdict[kFactor]) : 1.0f) {}

  template <class L>
  AMP_INLINE double span(i64 begin, i64 end, i64 stride) const {
    for (i64 i = begin; i < end; i += stride) {
      const auto g = gradient.load<L>(i) * factor;
      if (factor != 1) gradient.store<L>(i, g);
      wide_gradient.store<L>(i, g);
      value.store<L>(i, weight.load<L>(i));
    }
    return 0;
  }

  AMP_INLINE void finish(double) const {}
};

// Rounds each stand-in into its weight. The columns are the weight and the stand-in's value.
struct WriteBack : SumsParts {
  struct Args {
    double* changed;  // for each Row::index: whether the weight is now another
    i64 values_base;
  };
  static constexpr const char* kName = "write_back";
  static constexpr int kColumns = 2;
  static constexpr bool kHasResult = true;
  PlainColumn weight, value;
  double* changed;

  AMP_INLINE WriteBack(const Args& args, const Row<kColumns>& row)
      : weight(row, 0), value(based(row, 1, args.values_base)), changed(args.changed + row.index) {}

  template <class L>
  AMP_INLINE double span(i64 begin, i64 end, i64 stride) const {
    typename L::F differs{};
    for (i64 i = begin; i < end; i += stride) {
      const auto x = value.load<L>(i);
      const auto same = weight.load<L>(i) == rounded<L>(weight.format, x);
      differs = L::select(same, differs, typename L::F{} + 1.0f);
      weight.store<L>(i, x);
    }
    return sum_of_lanes<L>(differs);
  }

  AMP_INLINE void finish(double total) const { *changed = total != 0; }
};

}  // namespace
}  // namespace amp_kit
