#pragma once

#include "lanes.h"

namespace amp_kit {
namespace {

// The first stage of torch.optim.Muon. In place of a weight it gives the direction, which matrix
// products then orthogonalize.
struct Muon {
  static constexpr const char* kName = "muon";
  enum Setting { kLr, kWeightDecay, kMaximize, kMomentum, kNesterov };
  enum Moment { kMean, kMoments };
  float momentum, rest;
  bool nesterov;

  AMP_INLINE Muon(const Number* settings, u32) {
    momentum = float(settings[kMomentum].get());
    rest = float(1 - settings[kMomentum].get());
    nesterov = settings[kNesterov].get() != 0;
  }

  template <class L, class F>
  AMP_INLINE F apply(const F&, F g, F (&moments)[kMoments], int) const {
    const F mean = moments[kMean] = moments[kMean] * momentum + g * rest;
    return nesterov ? mean * momentum + g * rest : mean;
  }
};

}  // namespace
}  // namespace amp_kit
