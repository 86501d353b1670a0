// The kernels of recurrent layers: a short convolution, and one token's step on a tile of a state.
//
// A tile is [rows][kStateColumns], with a row for each dimension of the key. The columns of a state never mix, so a
// tile can take a whole prompt while it stays in L1, and no step needs a horizontal sum.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

inline void convolve(const float* const* inputs, const float* kernel, int taps, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < taps; tap++) sum = fma(load(inputs[tap] + i), load(kernel + tap * count + i), sum);
    store(out + i, sum);
  }
}

constexpr int kStateVectors = kStateColumns / kLanes;
constexpr int kRowChains = 8 / kStateVectors;  // Eight sums at once hide the latency of a multiply-add.

// Sums weights[row] * vector_at(row, v) over the rows of a tile.
template <class VectorAt>
TOKENMILL_INLINE void weigh_rows(int rows, const float* weights, float* out, const VectorAt& vector_at) {
  Floats sums[kRowChains][kStateVectors] = {};
  const auto add_row = [&](int row, Floats* chain) __attribute__((always_inline)) {
    const Floats weight = splat(weights[row]);
    TOKENMILL_UNROLL
    for (int v = 0; v < kStateVectors; v++) chain[v] = fma(weight, vector_at(row, v), chain[v]);
  };
  int row = 0;
  for (; row + kRowChains <= rows; row += kRowChains) {
    TOKENMILL_UNROLL
    for (int chain = 0; chain < kRowChains; chain++) add_row(row + chain, sums[chain]);
  }
  for (; row < rows; row++) add_row(row, sums[0]);
  TOKENMILL_UNROLL
  for (int v = 0; v < kStateVectors; v++) {
    TOKENMILL_UNROLL
    for (int chain = 1; chain < kRowChains; chain++) sums[0][v] += sums[chain][v];
    store(out + v * kLanes, sums[0][v]);
  }
}

inline void recall_state(const float* tile, int rows, const float* key, float* out) {
  // In decoding every tile comes from memory, and the next one follows this.
  const float* next = tile + rows * kStateColumns;
  weigh_rows(rows, key, out, [=](int row, int v) __attribute__((always_inline)) {
    const int at = row * kStateColumns + v * kLanes;
    if (v * kLanes % 16 == 0) __builtin_prefetch(next + at, 1, 2);
    return load(tile + at);
  });
}

inline void update_state(const float* tile, const StateUpdate& change, const float* query, float* changed, float* out) {
  const Floats factor = splat(change.factor);
  const float* key = change.key;
  Floats update[kStateVectors];
  TOKENMILL_UNROLL
  for (int v = 0; v < kStateVectors; v++) update[v] = load(change.update + v * kLanes);
  weigh_rows(change.rows, query, out, [&](int row, int v) __attribute__((always_inline)) {
    const int at = row * kStateColumns + v * kLanes;
    const Floats state = fma(splat(key[row]), update[v], load(tile + at) * factor);
    store(changed + at, state);
    return state;
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
