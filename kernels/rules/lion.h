#pragma once

#include "lanes.h"

namespace amp_kit {
namespace {

// amp_kit.Lion.
struct Lion {
  static constexpr const char* kName = "lion";
  enum Setting { kLr, kWeightDecay, kMaximize, kBeta1, kBeta2 };
  enum Moment { kMean, kMoments };
  float lr, shrink, beta1, rest1, beta2, rest2;

  AMP_INLINE Lion(const Number* settings, u32) {
    const double first = settings[kBeta1].get(), second = settings[kBeta2].get();
    lr = float(settings[kLr].get());
    shrink = float(1 - settings[kLr].get() * settings[kWeightDecay].get());
    beta1 = float(first), rest1 = float(1 - first);
    beta2 = float(second), rest2 = float(1 - second);
  }

  template <class L, class F>
  AMP_INLINE F apply(const F& w, F g, F (&moments)[kMoments], int) const {
    const F blend = moments[kMean] * beta1 + g * rest1;
    moments[kMean] = moments[kMean] * beta2 + g * rest2;
    const F move = L::floats((L::bits(blend) & 0x80000000u) ^ bits_of(lr));
    return w * shrink - L::select(blend == 0.0f, F{}, move);
  }
};

}  // namespace
}  // namespace amp_kit
