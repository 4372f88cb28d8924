#pragma once

#include "formats/plain.h"

namespace amp_kit {
namespace {

// A moment as 8-bit floats with four bits of mantissa. Each block has one byte for its scale: the
// fp32 exponent of the smallest normal code. amp_kit/formats/int8.py explains the arithmetic.
template <bool Signed>
struct Int8 {
  static constexpr u32 kMagnitude = Signed ? 0x7f : 0xff;
  static constexpr u32 kDropped = 19, kOctave = 1u << 23;
  static constexpr u32 kOctaves = (kMagnitude >> 4) - 1, kLowestScale = 5;

  template <class L>
  static AMP_INLINE typename L::F load(const Buffers& at, i64 i) {
    const u32 scale = u32(read<u8>(static_cast<const u8*>(at.second) + block_of(i))) << 23;
    const auto code = L::from_bytes(read_at<typename L::B, u8>(at.first, i));
    const auto lifted = ((Signed ? code & kMagnitude : code) << kDropped) + scale;
    const auto size = L::smaller(lifted - kOctave, L::bits(L::floats(lifted) - float_of(scale)));
    return L::floats(Signed ? size ^ ((code << 24u) & 0x80000000u) : size);
  }

  // Given the bits of a block's largest magnitude, which must fit when it is rounded up.
  static AMP_INLINE u32 scale_for(u32 largest) {
    const u32 exponent = (largest + (1u << kDropped) - 1) >> 23;
    return exponent > kOctaves + kLowestScale ? exponent - kOctaves : kLowestScale;
  }

  // Rounds up with a chance that makes it unbiased, by the low 16 bits of the noise. A signed
  // moment sets `lowest`, which keeps the squares under it from rounding to zero.
  template <class L>
  static AMP_INLINE void store(const Buffers& at, i64 i, const typename L::F& x,
                               const typename L::U& noise, u32 exponent, typename L::U& lowest) {
    const u32 scale = exponent << 23;
    const auto size = L::bits(x) & 0x7fffffffu;
    const auto lifted = L::larger(size + kOctave, L::bits(L::floats(size) + float_of(scale)));
    auto code = (lifted + ((noise & 0xffffu) << 3u) + (4 - scale)) >> kDropped;
    if (Signed) {
      lowest = L::smaller(code, typename L::U{} + 1u);
      code = code ^ ((L::bits(x) >> 24u) & 0x80u);
    } else {
      code = L::larger(code, lowest);
    }
    write(static_cast<u8*>(at.first) + i, L::to_bytes(code));
  }
};

}  // namespace
}  // namespace amp_kit
