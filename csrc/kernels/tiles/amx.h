// The matrix unit of Intel's Xeons since Sapphire Rapids. One instruction multiplies 16 tokens by 16 rows of a block.
//
// A vector of rows is unpacked as [quad][row], which is just how AMX wants its second operand. Every block has scales
// of its own, so the sums leave the unit after each, and the vector units scale them while it does the next tokens.
#pragma once

#include "kernels/tiles/tile.h"

namespace tokenmill::TOKENMILL_ISA {

// The instructions are written out, because GCC's intrinsics do not tell it which memory they read.
class MatrixUnit {
 public:
  static constexpr int kTokens = 16;
  // With two scales to a block, the scaling alone takes as long as VNNI's whole product.
  static constexpr bool serves(const Format& format) { return !format.is_float() && format.groups() == 1; }

  explicit MatrixUnit(bool is_used) : is_used_(is_used) {
    if (is_used) asm volatile("ldtilecfg %0" : : "m"(kShapes));
  }
  ~MatrixUnit() {
    if (is_used_) asm volatile("tilerelease");  // Otherwise every switch of threads would save 8 KB of registers.
  }

  template <int kFormat>
  static TOKENMILL_INLINE void meet_tokens(const Unpacked<kFormat> (&tile)[kTileVectors], const InputBlock* tokens,
                                           int count, float* sums) {
    static_assert(kTileVectors == 2 && kLanes == 16);
    Ints dots[kTileVectors][kTokens];
    load_register<kCodes>(tile[0].quads, sizeof(Words));
    load_register<kCodes + 1>(tile[1].quads, sizeof(Words));
    multiply(tokens);
    for (int first = 0; first < count; first += kTokens) {
      store_register<kDots>(dots[0]);
      store_register<kDots + 1>(dots[1]);
      if (first + kTokens < count) multiply(tokens + first + kTokens);
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; t++) {
        const Floats scale = splat(tokens[first + t].scale), sum = splat(tokens[first + t].sums[0]);
        TOKENMILL_UNROLL
        for (int v = 0; v < kTileVectors; v++)
          add_scaled(sums + (first + t) * kStripRows + v * kLanes, dots[v][t], tile[v], 0, scale, sum);
      }
    }
  }

 private:
  // These are the unit's registers. The dots and the codes take one for each vector of rows.
  static constexpr int kDots = 0, kCodes = 2, kInputs = 4;

  struct alignas(64) Shapes {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes{1, {}, {64, 64, 64, 64, kBlockColumns}, {kTokens, kTokens, kQuads, kQuads, kTokens}};

  template <int kRegister>
  static TOKENMILL_INLINE void load_register(const void* from, size_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kRegister) : "memory");
  }

  template <int kRegister>
  static TOKENMILL_INLINE void store_register(Ints* to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(sizeof(Ints)), "i"(kRegister) : "memory");
  }

  // The inputs are signed, and the codes are not.
  template <int kVector>
  static TOKENMILL_INLINE void multiply_vector() {
    asm volatile("tilezero %%tmm%c0\n\ttdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kDots + kVector), "i"(kInputs), "i"(kCodes + kVector));
  }

  static TOKENMILL_INLINE void multiply(const InputBlock* tokens) {
    load_register<kInputs>(tokens->codes, sizeof(InputBlock));
    multiply_vector<0>();
    multiply_vector<1>();
  }

  bool is_used_;
};

}  // namespace tokenmill::TOKENMILL_ISA
