// Loops that do nothing but press on one of the machine's limits, so that it can be measured.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

inline uint32_t checksum(const uint8_t* bytes, size_t count, bool prefetch) {
  constexpr int kStreams = 4;
  const size_t length = count / kStreams / 64 * 64;
  Words sum{};
  for (size_t line = 0; line < length; line += 64)
    for (int stream = 0; stream < kStreams; stream++) {
      const uint8_t* from = bytes + stream * length + line;
      if (prefetch) __builtin_prefetch(from + 2048, 0, 2);
      for (size_t i = 0; i < 64; i += sizeof sum) sum += load<Words>(from + i);
    }
  return reduce_max(Ints(sum));
}

// Nothing is loaded: each sum serves as its own codes, so that the compiler cannot skip a product. The codes count as
// the widest that need no care for overflow, so each product is widened to 32 bits at once.
inline Multiplied multiply_bytes(const int8_t* inputs, int rounds) {
  constexpr int kSums = kRegisters / 2 - 2, kCount = kRegisters / 4;
  Words sums[kSums], total{};
  for (int s = 0; s < kSums; s++) sums[s] = splat_quad(inputs + s);
  for (int round = 0; round < rounds; round++) {
    TOKENMILL_UNROLL
    for (Words& sum : sums) {
      Words codes[kCount];
      for (Words& quad : codes) quad = sum;
      Dot<127, kCount> dot;
      TOKENMILL_UNROLL
      for (int quad = 0; quad < kCount; quad += kDotStep) dot.add(codes, inputs, quad);
      sum += Words(dot.sum);
    }
  }
  for (const Words& sum : sums) total += sum;
  return {int64_t{rounds} * kSums * kCount * int{sizeof(Words)}, reduce_max(Ints(total))};
}

}  // namespace tokenmill::TOKENMILL_ISA
