// A tile is a few vectors of rows of one unpacked block. This is how it meets tokens with vector instructions alone.
#pragma once

#include "kernels/kernels.h"
#include "kernels/unpack.h"

namespace tokenmill::TOKENMILL_ISA {

// Each broadcast input serves this many vectors of rows, and each vector of codes this many tokens.
// Other shapes gain nothing: 4 x 2 was tried on Zen 3, and 2 x 8 and unrolling twice on Skylake-SP.
constexpr int kTileVectors = 2, kTileTokens = 4;
constexpr bool kTileFillsRegisters = kTileVectors * kQuads >= kRegisters;

// Adds the integer dot products of one token with a vector of rows to their running sums.
template <int kFormat>
TOKENMILL_INLINE void add_scaled(float* sums, Ints dot, const Unpacked<kFormat>& rows, int group, Floats input_scale,
                                 Floats input_sum) {
  const Floats sum = load(sums);
  if constexpr (kFormats[kFormat].has_base()) {
    store(sums, fma(to_floats(dot) * input_scale, rows.scales[group], fma(input_sum, rows.bases[group], sum)));
  } else {
    store(sums, fma(fma(to_floats(dot), input_scale, input_sum), rows.scales[group], sum));
  }
}

template <int kTokens, int kFormat, int kVectors>
TOKENMILL_INLINE void meet_tokens(const Unpacked<kFormat> (&tile)[kVectors], const InputBlock* tokens, float* sums) {
  constexpr Format kIs = kFormats[kFormat];
  constexpr int kGroups = kIs.groups(), kGroupQuads = kIs.group / 4;
  static_assert(!kIs.has_base() || code_offset(kIs.max_code()) == 0);
  TOKENMILL_UNROLL
  for (int g = 0; g < kGroups; g++) {
    Dot<kIs.max_code(), kGroupQuads> dots[kTokens][kVectors];
    TOKENMILL_UNROLL
    for (int quad = 0; quad < kGroupQuads; quad += kDotStep) {
      TOKENMILL_UNROLL
      for (int t = 0; t < kTokens; t++) {
        TOKENMILL_UNROLL
        for (int v = 0; v < kVectors; v++)
          dots[t][v].add(tile[v].quads + g * kGroupQuads, tokens[t].codes + g * kIs.group, quad);
      }
    }
    TOKENMILL_UNROLL
    for (int t = 0; t < kTokens; t++) {
      const Floats input_scale = splat(tokens[t].scale), input_sum = splat(tokens[t].sums[g]);
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; v++)
        add_scaled(sums + t * kStripRows + v * kLanes, dots[t][v].sum, tile[v], g, input_scale, input_sum);
    }
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
