// These are the primitives of vector.h in plain C++, for any little-endian processor. This is also their definition.
#pragma once

#include "kernels/simd/types.h"
#include "weights/half.h"

namespace tokenmill::TOKENMILL_ISA {

// Rounds twice: a true fused multiply-add would be a slow library call where the processor has none.
TOKENMILL_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
// Both give `b` if either is NaN.
TOKENMILL_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
TOKENMILL_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
// Ties go to even. Needs |x| < 2^22.
TOKENMILL_INLINE Ints round_to_ints(Floats x) { return Ints(Words(x + 0x1.8p23f) - Words(splat(0x1.8p23f))); }

template <class Vector, class Element>
TOKENMILL_INLINE Vector load_widened(const void* from) {
  Vector x{};
  for (int i = 0; i < kLanes; i++) x[i] = load<Element>(static_cast<const Element*>(from) + i);
  return x;
}
TOKENMILL_INLINE Words splat_quad(const int8_t* codes) { return load<uint32_t>(codes) - Words{}; }
TOKENMILL_INLINE Words load_uint16(const void* from) { return load_widened<Words, uint16_t>(from); }
TOKENMILL_INLINE Ints load_int8(const void* from) { return load_widened<Ints, int8_t>(from); }

// Does what half_to_float does, on all lanes.
TOKENMILL_INLINE Floats load_halves(const void* from) {
  const Words half = load_uint16(from), magnitude = (half & 0x7FFF) << 13;
  const Words bits = magnitude >= 0x7C00u << 13 ? magnitude | 0x7F800000u : Words(Floats(magnitude) * 0x1p112f);
  return Floats(bits | (half & 0x8000) << 16);
}
TOKENMILL_INLINE Floats splat_half(const void* from) { return splat(half_to_float(load<uint16_t>(from))); }
TOKENMILL_INLINE void store_halves(void* to, Floats x) {
  for (int i = 0; i < kLanes; i++) store(static_cast<uint16_t*>(to) + i, float_to_half(x[i]));
}
TOKENMILL_INLINE void store_int8(void* to, Ints x) {
  for (int i = 0; i < kLanes; i++) static_cast<int8_t*>(to)[i] = x[i];
}

TOKENMILL_INLINE float reduce_add(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
template <class Vector>
TOKENMILL_INLINE auto reduce_max(Vector x) {
  auto best = x[0];
  for (int i = 1; i < kLanes; i++) best = x[i] > best ? x[i] : best;
  return best;
}

// Replaces each byte, which must be under 16, with its entry.
TOKENMILL_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

// Replaces each lane with its entry.
TOKENMILL_INLINE Words gather(const uint32_t* table, Words indices) {
  return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

// Multiplies unsigned by signed bytes, and adds neighbours into signed 16 bits. The caller rules out overflow.
TOKENMILL_INLINE HalfWords pair_products(Words codes, Words inputs) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Words))));
  const HalfWords even = HalfWords(Shorts(HalfWords(inputs) << 8) >> 8), odd = HalfWords(Shorts(inputs) >> 8);
  return (HalfWords(codes) & 0xFF) * even + (HalfWords(codes) >> 8) * odd;
}
// Adds neighbouring signed 16-bit values into 32 bits.
TOKENMILL_INLINE Ints add_pairs(HalfWords x) { return (Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16); }

// Widens two signed bytes for each lane into a pair of 16-bit integers.
TOKENMILL_INLINE Words load_int8_pairs(const void* from) {
  HalfWords pairs{};
  for (int i = 0; i < 2 * kLanes; i++) pairs[i] = static_cast<const int8_t*>(from)[i];
  return Words(pairs);
}
TOKENMILL_INLINE void store_int16(void* to, Ints x) {
  for (int i = 0; i < kLanes; i++) store(static_cast<int16_t*>(to) + i, int16_t(x[i]));
}
// Adds the dot product of each lane's pair of signed 16-bit integers with `pair`. The sum wraps around.
TOKENMILL_INLINE Ints add_short_dots(Ints sum, Words pairs, const int16_t* pair) {
  const Ints first = Ints(pairs << 16) >> 16, second = Ints(pairs) >> 16;
  return Ints(Words(sum) + Words(first * int32_t(pair[0])) + Words(second * int32_t(pair[1])));
}

}  // namespace tokenmill::TOKENMILL_ISA
