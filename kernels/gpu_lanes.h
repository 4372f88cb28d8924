// Lanes for CUDA, where the threads of a warp can exchange values.
#pragma once

#include "formats/plain.h"

namespace amp_kit {
namespace {

constexpr int kWarp = 32;
constexpr u32 kWholeWarp = 0xffffffffu;

// Neighbouring threads share a block of a format. The teams of a warp stay in step.
template <int N>
struct GpuLanes : PlainLanes<N> {
  static constexpr int kTeam = kBlock / N < kWarp ? kBlock / N : kWarp;

  static AMP_INLINE u32 largest_in_team(u32 top) {
    AMP_UNROLL
    for (int distance = 1; distance < kTeam; distance *= 2) {
      const u32 other = __shfl_xor_sync(kWholeWarp, top, distance);
      top = other > top ? other : top;
    }
    return top;
  }

  static AMP_INLINE bool any_team(bool has_work) { return __any_sync(kWholeWarp, has_work); }
};

// 16 bytes of a half tensor, and twice 16 of an fp32 one. Integer instructions are the scarce ones,
// and the compiler would spend several times as many on moving bytes.
struct Wide : GpuLanes<8> {
  static AMP_INLINE U as_upper(const H& x) {
    const auto words = cast<Pack<u32, 4>>(x);
    U result;
    for (int i = 0; i < 8; ++i) {
      result.lane[i] = i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16;
    }
    return result;
  }

  static AMP_INLINE H upper(const U& x) {
    Pack<u32, 4> words;
    for (int i = 0; i < 4; ++i) words.lane[i] = __byte_perm(x[2 * i], x[2 * i + 1], 0x7632);
    return cast<H>(words);
  }

  static AMP_INLINE U as_top(const B& x) {
    const auto words = cast<Pack<u32, 2>>(x);
    U result;
    for (int i = 0; i < 8; ++i) result.lane[i] = (words[i / 4] << (24 - 8 * (i % 4))) & 0xff000000u;
    return result;
  }

  static AMP_INLINE B top(const U& x) {
    Pack<u32, 2> words;
    for (int i = 0; i < 8; i += 4) {
      const u32 low = __byte_perm(x[i], x[i + 1], 0x73);
      const u32 high = __byte_perm(x[i + 2], x[i + 3], 0x73);
      words.lane[i / 4] = __byte_perm(low, high, 0x5410);
    }
    return cast<B>(words);
  }

 private:
  template <class To, class From>
  static AMP_INLINE To cast(const From& x) {
    To result;
    memcpy(&result, &x, sizeof result);
    return result;
  }
};

}  // namespace
}  // namespace amp_kit
