// The combinations of formats for which each kernel gets a loop of its own on the CPU. Any other
// works too, in a loop that branches on them.
#pragma once

#include "kernels.h"

namespace amp_kit {
namespace {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class Format, class... Formats>
constexpr i64 code_in(const ColumnOf<Formats...>*) {
  i64 code = 0;
  return ((++code, kSame<Format, Formats>) || ...) ? code : i64(kAbsent);
}

// The code of a format in the place of a column.
template <class Format>
constexpr i64 at(int column) {
  return code_in<Format>(static_cast<const Column*>(nullptr)) << (kCodeBits * column);
}

template <i64... Each>
struct Codes {};

template <class Kernel>
struct UsualFormats {
  using All = Codes<>;
};

template <>
struct UsualFormats<Norm> {
  using All = Codes<kFp32, kFp16, kBf16>;
};

template <>
struct UsualFormats<Axpby> {
  template <class From, class To>
  static constexpr i64 kScaling = at<From>(0) | at<To>(2);
  using All = Codes<kScaling<Fp32, Fp32>, kScaling<Fp16, Fp16>, kScaling<Bf16, Bf16>>;
};

template <>
struct UsualFormats<Fill> {
  template <class Half>
  static constexpr i64 kFilling = at<Half>(0) | at<Mastered<Half>>(1) | at<Fp32>(3) | at<Fp32>(4);
  using All = Codes<kFilling<Fp16>, kFilling<Bf16>>;
};

template <>
struct UsualFormats<WriteBack> {
  using All = Codes<kFp16 | at<Fp32>(1), kBf16 | at<Fp32>(1)>;
};

template <>
struct UsualFormats<Follow> {
  template <class Weight>
  static constexpr i64 kOf = at<Fp32>(0) | at<Weight>(1);
  using All = Codes<kOf<Fp32>, kOf<Mastered<Fp16>>, kOf<Mastered<Bf16>>, kOf<Split>, kOf<Bf16>>;
};

template <class Gradient, class Weight, class Moment>
constexpr i64 updating(int moments) {
  i64 formats = at<Gradient>(0) | at<Weight>(1);
  for (int k = 0; k < moments; ++k) formats |= at<Moment>(3 + 2 * k);
  return formats;
}

template <class Rule>
struct UsualFormats<Update<Rule>> {
  template <class Gradient, class Weight, class Moment = Fp32>
  static constexpr i64 kWith = updating<Gradient, Weight, Moment>(Rule::kUsualMoments);
  using All =
      Codes<kWith<Fp32, Fp32>, kWith<Fp16, Mastered<Fp16>>, kWith<Bf16, Mastered<Bf16>>,
            kWith<Bf16, Split>, kWith<Bf16, Stochastic>, kWith<Bf16, Stochastic, Stochastic>>;
};

}  // namespace
}  // namespace amp_kit
