// Norms and the other passes over one row of floats.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

inline void add(const float* left, const float* right, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) store(out + i, load(left + i) + load(right + i));
}

inline void normalize(const float* row, int count, bool subtract_mean, float epsilon, const float* gain,
                      const float* bias, float* out) {
  Floats sum{}, squares{};
  if (subtract_mean)
    for (int i = 0; i < count; i += kLanes) sum += keep_first(load(row + i), count - i, 0);
  const float mean = reduce_add(sum) / count;
  for (int i = 0; i < count; i += kLanes) {
    const Floats centred = keep_first(load(row + i) - mean, count - i, 0);
    squares = fma(centred, centred, squares);
  }
  // An overflowed variance would turn the row into zeros, and the overflow into plausible text.
  const float variance = reduce_add(squares) / count;
  const float factor = variance < kInfinity ? 1 / __builtin_sqrtf(variance + epsilon) : __builtin_nanf("");
  for (int i = 0; i < count; i += kLanes) {
    const Floats scaled = (load(row + i) - mean) * factor * load(gain + i);
    store(out + i, bias ? scaled + load(bias + i) : scaled);
  }
}

inline float finite_max(const float* values, int count) {
  Floats best = splat(values[0]);
  Ints peak{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load_first(values + i, count - i, values[0]);
    best = max(best, x);
    peak = max_magnitude(peak, x);
  }
  return reduce_magnitude(peak) < kInfinity ? reduce_max(best) : __builtin_nanf("");
}

inline float exponentiate(const float* values, int count, float shift, float factor, float* out) {
  // Summed in runs: added one by one to a large total, the long tail of a vocabulary would be rounded away.
  constexpr int kRun = 64 * kLanes;
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    Floats sum{};
    for (int i = first; i < first + kRun && i < count; i += kLanes) {
      const Floats weight = exp((load_first(values + i, count - i, -kInfinity) - shift) * factor);
      store(out + i, weight);
      sum += weight;
    }
    total += reduce_add(sum);
  }
  return total;
}

}  // namespace tokenmill::TOKENMILL_ISA
