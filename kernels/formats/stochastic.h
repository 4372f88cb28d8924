#pragma once

#include "formats/plain.h"

namespace amp_kit {
namespace {

// bf16 that rounds up with a chance that makes it unbiased, by the low 16 bits of the noise.
struct Stochastic : Bf16 {
  static constexpr bool kNeedsNoise = true;

  template <class L>
  static AMP_INLINE void store(const Buffers& at, i64 i, const typename L::F& x,
                               const typename L::U& noise) {
    write(static_cast<u16*>(at.first) + i, L::upper(nudged<L>(x, noise & 0xffffu)));
  }
};

}  // namespace
}  // namespace amp_kit
