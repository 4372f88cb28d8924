#pragma once

#include "lanes.h"

namespace amp_kit {
namespace {

// torch.optim.SGD.
struct Sgd {
  static constexpr const char* kName = "sgd";
  enum Setting { kLr, kWeightDecay, kMaximize, kMomentum, kDampening, kNesterov };
  enum Moment { kVelocity, kMoments };
  float lr, l2, momentum, kept, intake;
  bool nesterov;

  AMP_INLINE Sgd(const Number* settings, u32 step) {
    lr = float(settings[kLr].get());
    l2 = float(settings[kWeightDecay].get());
    momentum = float(settings[kMomentum].get());
    // torch does not dampen the first gradient.
    intake = step == 1 ? 1.0f : float(1 - settings[kDampening].get());
    nesterov = settings[kNesterov].get() != 0;
    kept = momentum;
    // One that lives on the device may be 0. Then torch neither moves nor uses the velocity.
    if (momentum == 0) kept = 1, intake = 0, nesterov = true;
  }

  template <class L, class F>
  AMP_INLINE F apply(const F& w, F g, F (&moments)[kMoments], int count) const {
    if (l2 != 0) g = g + w * l2;
    if (count > kVelocity) {
      const F v = moments[kVelocity] = moments[kVelocity] * kept + g * intake;
      g = nesterov ? g + v * momentum : v;
    }
    return w - g * lr;
  }
};

}  // namespace
}  // namespace amp_kit
