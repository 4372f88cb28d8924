#pragma once

#include "formats/split.h"

namespace amp_kit {
namespace {

// The upper 24 bits of an fp32 value, as a bf16 weight and an int8 remainder. The other 8 bits
// round it up with a chance that makes it unbiased, by the low 8 bits of the noise.
struct Split8 {
  static constexpr bool kNeedsNoise = true;

  template <class L>
  static AMP_INLINE typename L::F load(const Buffers& at, i64 i) {
    const auto rest = L::as_top(read_at<typename L::B, u8>(at.second, i)) >> 16u;
    return with_remainder<L>(Bf16::load<L>(at, i), rest);
  }

  template <class L>
  static AMP_INLINE void store(const Buffers& at, i64 i, const typename L::F& x,
                               const typename L::U& noise) {
    const auto bits = nudged<L>(x, (noise & 0xffu) + kHalfStep);
    write(static_cast<u8*>(at.second) + i, L::top((bits << 16u) + (kHalfStep << 16)));
    write(static_cast<u16*>(at.first) + i, L::upper(bits));
  }
};

}  // namespace
}  // namespace amp_kit
