// Arm's i8mm, as in Graviton3 and Apple's M2. One SMMLA multiplies two tokens by two rows over eight columns, which is
// twice the work of an SDOT. The rows are paired once for all tokens.
#pragma once

#include "kernels/tiles/tile.h"

namespace tokenmill::TOKENMILL_ISA {

class MatrixUnit {
 public:
  static constexpr int kTokens = 4;
  static constexpr bool serves(const Format& format) { return !format.is_float(); }

  explicit MatrixUnit([[maybe_unused]] bool is_used) {}

  template <int kFormat>
  static TOKENMILL_INLINE void meet_tokens(const Unpacked<kFormat> (&tile)[kTileVectors], const InputBlock* tokens,
                                           int count, float* sums) {
    constexpr uint32_t kFlip = 0x01010101u * code_offset(kFormats[kFormat].max_code());
    RowPairs pairs[kTileVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kTileVectors; v++) {
      TOKENMILL_UNROLL
      for (int octet = 0; octet < kOctets; octet++) {
        const Words first = tile[v].quads[2 * octet] ^ kFlip, second = tile[v].quads[2 * octet + 1] ^ kFlip;
        pairs[v][octet][0] = int8x16_t(vzip1q_u32(first, second));
        pairs[v][octet][1] = int8x16_t(vzip2q_u32(first, second));
      }
    }
    TOKENMILL_NO_UNROLL
    for (int t = 0; t < count; t += 2) meet_two(tile, pairs, tokens + t, sums + t * kStripRows);
  }

 private:
  static constexpr int kOctets = kBlockColumns / 8;
  using RowPairs = int8x16_t[kOctets][2];  // For eight columns, these are rows 0 and 1 of a vector, and rows 2 and 3.

  template <int kFormat>
  static TOKENMILL_INLINE void meet_two(const Unpacked<kFormat> (&tile)[kTileVectors],
                                        const RowPairs (&pairs)[kTileVectors], const InputBlock* tokens, float* sums) {
    constexpr int kGroups = kFormats[kFormat].groups(), kGroupOctets = kOctets / kGroups;
    TOKENMILL_UNROLL
    for (int g = 0; g < kGroups; g++) {
      int32x4_t dots[kTileVectors][2] = {};  // Each is [token][row of the pair].
      TOKENMILL_UNROLL
      for (int octet = g * kGroupOctets; octet < (g + 1) * kGroupOctets; octet++) {
        const int8x16_t both = vcombine_s8(vld1_s8(tokens[0].codes + 8 * octet), vld1_s8(tokens[1].codes + 8 * octet));
        TOKENMILL_UNROLL
        for (int v = 0; v < kTileVectors; v++) {
          dots[v][0] = vmmlaq_s32(dots[v][0], both, pairs[v][octet][0]);
          dots[v][1] = vmmlaq_s32(dots[v][1], both, pairs[v][octet][1]);
        }
      }
      TOKENMILL_UNROLL
      for (int t = 0; t < 2; t++) {
        const Floats scale = splat(tokens[t].scale), sum = splat(tokens[t].sums[g]);
        TOKENMILL_UNROLL
        for (int v = 0; v < kTileVectors; v++) {
          const int64x2_t low = int64x2_t(dots[v][0]), high = int64x2_t(dots[v][1]);
          const Ints dot = Ints(t == 0 ? vzip1q_s64(low, high) : vzip2q_s64(low, high));
          add_scaled(sums + t * kStripRows + v * kLanes, dot, tile[v], g, scale, sum);
        }
      }
    }
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
