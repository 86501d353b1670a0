// Some processors multiply small matrices of bytes in one instruction. A MatrixUnit takes over a tile's tokens from
// tile.h, kTokens at a time. Integer sums are exact and the scaling is the same, so no bit of a result changes.
#pragma once

#if defined(TOKENMILL_AMX)
#include "kernels/tiles/amx.h"
#elif defined(TOKENMILL_I8MM)
#include "kernels/tiles/i8mm.h"
#else
#include "kernels/tiles/tile.h"

namespace tokenmill::TOKENMILL_ISA {

// This one stands for none, and shows the interface.
struct MatrixUnit {
  static constexpr int kTokens = 1;
  static constexpr bool serves(const Format&) { return false; }

  // An object lives for as long as a strip is multiplied.
  explicit MatrixUnit([[maybe_unused]] bool is_used) {}

  // `count` is a multiple of kTokens.
  template <int kFormat>
  static void meet_tokens(const Unpacked<kFormat> (&tile)[kTileVectors], const InputBlock* tokens, int count,
                          float* sums);
};

}  // namespace tokenmill::TOKENMILL_ISA
#endif
