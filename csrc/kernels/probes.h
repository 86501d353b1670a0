// Loops that do nothing but press on one of the machine's limits, so that it can be measured.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

inline uint32_t checksum(const uint8_t* bytes, size_t count) {
  constexpr int kStreams = 4;
  const size_t length = count / kStreams / 64 * 64;
  Words sum{};
  for (size_t line = 0; line < length; line += 64)
    for (int stream = 0; stream < kStreams; stream++) {
      const uint8_t* from = bytes + stream * length + line;
      __builtin_prefetch(from + 2048, 0, 2);
      for (size_t i = 0; i < 64; i += sizeof sum) sum += load<Words>(from + i);
    }
  return reduce_max(Ints(sum));
}

// The widest codes that need no care for overflow, so each product is widened to 32 bits at once.
inline int32_t multiply_bytes(const int8_t* inputs, int count) {
  constexpr int kVectors = kRegisters / 2 / kQuads;
  Ints sum{};
  for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
    Words codes[kVectors * kQuads];
    for (int i = 0; i < kVectors * kQuads; i++) codes[i] = load<Words>(inputs + (row + i) * sizeof(Words));
    for (int column = 0; column < count; column += kBlockColumns) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; v++) sum += dot<127, kQuads>(codes + v * kQuads, inputs + column);
    }
  }
  return reduce_max(sum);
}

}  // namespace tokenmill::TOKENMILL_ISA
