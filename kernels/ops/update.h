#pragma once

#include "ops/parts.h"

namespace amp_kit {
namespace {

// MurmurHash3's finalizer: consecutive inputs give unrelated outputs.
template <class U>
AMP_INLINE U scramble(U x) {
  x = (x ^ (x >> 16u)) * 0x85ebca6bu;
  x = (x ^ (x >> 13u)) * 0xc2b2ae35u;
  return x ^ (x >> 16u);
}

// Any rule on any formats, from a stored gradient to a new weight. The columns are the gradient,
// two buffers for the weight and for each moment, and the step count.
template <class Rule>
struct Update : SumsParts {
  static constexpr int kNumbers = 1000;
  struct Args {
    const double* verdict;
    Number numbers[kNumbers];  // the rule's settings for one group after another
  };
  static constexpr const char* kName = Rule::kName;
  static constexpr int kMoments = Rule::kMoments, kColumns = 4 + 2 * kMoments;
  static constexpr bool kHasResult = false;  // finish() ignores the total
  Row<kColumns> row;
  float* steps;
  u32 step;
  bool skip;
  float factor;
  Rule rule;

  AMP_INLINE Update(const Args& args, const Row<kColumns>& row)
      : row(row),
        steps(static_cast<float*>(row.data[kColumns - 1])),
        step(steps ? u32(*steps) + 1 : 1),
        skip(args.verdict[kSkip] != 0),
        factor(float(args.verdict[kFactor])),
        rule(args.numbers + row.settings, step) {
    if (args.numbers[row.settings + Rule::kMaximize].get() != 0) factor = -factor;
  }

  template <class L>
  AMP_INLINE double span(i64 begin, i64 end, i64 stride) const {
    if (skip) return 0;
    const PlainColumn gradient(row, 0);
    const Column weight(row, 1);
    bool needs_noise = weight.needs_noise();
    int count = 0;
    AMP_UNROLL
    for (int k = 0; k < kMoments; ++k) {
      needs_noise |= moment(k).needs_noise();
      count += moment(k).present();
    }
    const u32 seed = scramble(step);
    for (i64 i = begin; i < end; i += stride) {
      const auto g = gradient.load<L>(i) * factor;
      const auto w = weight.load<L>(i);
      typename L::F moments[kMoments];
      AMP_UNROLL
      for (int k = 0; k < kMoments; ++k) moments[k] = moment(k).template load<L>(i);
      // From what replicas and a resumed run agree on. The value keeps alike tensors apart.
      typename L::U noise{};
      if (needs_noise) noise = scramble((L::places() + (u32(i) + seed)) ^ L::bits(w));
      const auto next = rule.template apply<L>(w, g, moments, count);
      AMP_UNROLL
      for (int k = 0; k < kMoments; ++k) {
        moment(k).template store<L>(i, moments[k], noise >> (k == 0 ? 8u : 16u));
      }
      weight.store<L>(i, next, noise);
    }
    return 0;
  }

  AMP_INLINE void finish(double) const {
    if (!skip && steps) *steps += 1;
  }

 private:
  AMP_INLINE Column moment(int k) const { return Column(row, 3 + 2 * k); }
};

}  // namespace
}  // namespace amp_kit
