// All that follows a matrix product, in one pass while its sums are in L1: bias, activation, gate, scale, cap,
// residual.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

// x times the normal distribution function, by formula 7.1.26 of Abramowitz and Stegun (error under 2e-7).
TOKENMILL_INLINE Floats gelu(Floats x) {
  const Floats t = 1.0f / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  constexpr float kSeries[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  for (float term : kSeries) series = fma(series, t, splat(term));
  const Floats tail = 0.5f * series * t * exp(-0.5f * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

TOKENMILL_INLINE Floats load_biased(const float* sums, const float* bias, int index) {
  return bias ? load(sums + index) + load(bias + index) : load(sums + index);
}

// By value: stores to the output cannot alias a copy.
template <class Activate, class AdjustUp>
TOKENMILL_INLINE void finish_with(const Finish finish, const StripResult result, Activate activate,
                                  AdjustUp adjust_up) {
  for (int token = 0; token < result.tokens; token++) {
    const int from = token * kStripRows;
    const size_t to = size_t(token) * result.stride;
    for (int i = 0; i < result.width; i += kLanes) {
      Floats x = activate(load_biased(result.sums + from, result.bias, i));
      if (result.up) x *= adjust_up(load_biased(result.up + from, result.up_bias, i));
      x *= finish.scale;
      if (finish.soft_cap != 0) x = soft_cap(x, finish.soft_cap);
      store(result.out + to + i, result.residual ? x + load(result.residual + to + i) : x);
    }
  }
}

inline void finish_strip(const Finish& finish, const StripResult& result) {
  const auto apply = [&](auto activate) { finish_with(finish, result, activate, [](Floats up) { return up; }); };
  switch (finish.activation) {
    case Activation::kNone:
      return apply([](Floats x) { return x; });
    case Activation::kSilu:
      return apply([](Floats x) { return x / (1.0f + exp(-x)); });
    case Activation::kGelu:
      return apply([](Floats x) { return gelu(x); });
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 is the logistic function of 2u
      return apply([](Floats x) { return x / (1.0f + exp(-1.59576912f * fma(0.044715f * x * x, x, x))); });
    case Activation::kRelu:
      return apply([](Floats x) { return max(Floats{}, x); });
    case Activation::kRelu2:
      return apply([](Floats x) { return max(Floats{}, x) * x; });
    case Activation::kSigmoid:
      return apply([](Floats x) { return 1.0f / (1.0f + exp(-x)); });
    case Activation::kClampedSwiglu:
      return finish_with(
          finish, result, [](Floats x) { return min(splat(7), x) / (1.0f + exp(-1.702f * min(splat(7), x))); },
          [](Floats up) { return max(splat(-7), min(splat(7), up)) + 1.0f; });
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
