// The kernels are written in the primitives of one instruction set, and in what this file builds from them.
// A new instruction set is one more header like portable.h, and a line each here, in dispatch.cpp and in
// CMakeLists.txt. A matrix unit is a header in tiles/ instead.
#pragma once

#if defined(__AVX512F__)
#include "kernels/simd/avx512.h"
#elif defined(__AVX2__)
#include "kernels/simd/avx2.h"
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#include "kernels/simd/neon.h"
#else
#include "kernels/simd/portable.h"
#endif

namespace tokenmill::TOKENMILL_ISA {

constexpr float kInfinity = __builtin_inff();

TOKENMILL_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
TOKENMILL_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }
TOKENMILL_INLINE Floats load_bfloat16(const void* from) { return Floats(load_uint16(from) << 16); }
TOKENMILL_INLINE Floats swap_neighbours(Floats x) { return Floats(DoubleWords(x) << 32 | DoubleWords(x) >> 32); }

// Magnitudes order as their bits do, with NaN on top, so a NaN reaches the scale and stays visible.
TOKENMILL_INLINE Ints max_magnitude(Ints bits, Floats x) { return Ints(abs(x)) > bits ? Ints(abs(x)) : bits; }
TOKENMILL_INLINE float reduce_magnitude(Ints bits) { return __builtin_bit_cast(float, reduce_max(bits)); }

TOKENMILL_INLINE Ints lane_numbers() {
  constexpr int32_t kIndices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices);
}

// Keeps the first `count` lanes of x, and puts `rest` in the others.
TOKENMILL_INLINE Floats keep_first(Floats x, int count, float rest) { return lane_numbers() < count ? x : splat(rest); }

// Touches no memory beyond `count` floats.
TOKENMILL_INLINE Floats load_first(const float* from, int count, float rest) {
  if (count >= kLanes) return load(from);
  Floats x = splat(rest);
  for (int i = 0; i < count; i++) x[i] = from[i];
  return x;
}

// The result is within 2 ulp. It is exactly 0 under -87, which masked attention scores rely on, and NaN stays NaN.
TOKENMILL_INLINE Floats exp(Floats x) {
  const Floats clamped = min(splat(88.0f), max(splat(-87.0f), x));
  const Floats shifted = fma(clamped, splat(1.44269504f), splat(0x1.8p23f));  // its low bits are round(x / ln 2)
  const Floats whole = shifted - 0x1.8p23f;
  const Floats rest = fma(whole, splat(2.12194440e-4f), fma(whole, splat(-0.693359375f), clamped));
  constexpr float kSeries[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats series = splat(1.0f / 720);
  for (float term : kSeries) series = fma(series, rest, splat(term));
  return x < -87.0f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// Computes cap * tanh(x / cap). Near 0 the form with exp would cancel, so the Taylor series takes over.
TOKENMILL_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats u = x * (1 / cap);
  constexpr float kSeries[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
  Floats series = splat(62.0f / 2835);
  for (float term : kSeries) series = fma(series, u * u, splat(term));
  return abs(u) < 0.3f ? x * series : cap - 2 * cap / (exp(u + u) + 1.0f);
}

#ifdef TOKENMILL_HAS_BYTE_DOT
constexpr bool needs_limited_pairs(int) { return false; }
#else
constexpr bool needs_limited_pairs(int max_code) { return max_code * 2 * 127 > INT16_MAX; }
#endif

// Where a byte must be signed, Dot takes this much off every code.
#ifdef TOKENMILL_SIGNED_CODES
constexpr int code_offset(int max_code) { return max_code > INT8_MAX ? 128 : 0; }
#else
constexpr int code_offset(int) { return 0; }
#endif

// Each lane gets the exact dot product of kCount quads of codes with the same columns of one token's input. It is built
// up kDotStep quads at a time, so that several of them can advance together and share what they load.
#ifdef TOKENMILL_HAS_BYTE_DOT
constexpr int kDotStep = 4;

template <int kMaxCode, int kCount>
struct Dot {
  Ints sum{};

  TOKENMILL_INLINE void add(const Words* codes, const int8_t* inputs, int quad) {
    constexpr uint32_t kFlip = 0x01010101u * code_offset(kMaxCode);
    const Words offset[] = {codes[quad] ^ kFlip, codes[quad + 1] ^ kFlip, codes[quad + 2] ^ kFlip,
                            codes[quad + 3] ^ kFlip};
    sum = add_byte_dots(sum, offset, inputs + 4 * quad);
  }
};
#else
constexpr int kDotStep = 1;

template <int kMaxCode, int kCount>
struct Dot {
  // Stay in 16 bits for as long as no overflow is possible: a whole block, with codes of up to 4 bits.
  static constexpr int kRun = needs_limited_pairs(kMaxCode) ? 1 : INT16_MAX / (kMaxCode * 2 * 127);
  Ints sum{};
  HalfWords pairs{};

  TOKENMILL_INLINE void add(const Words* codes, const int8_t* inputs, int quad) {
    pairs = settled(pairs + pair_products(codes[quad], splat_quad(inputs + 4 * quad)));
    if ((quad + 1) % kRun == 0 || quad + 1 == kCount) {
      sum = settled(sum + add_pairs(pairs));
      pairs = HalfWords{};
    }
  }
};
#endif

}  // namespace tokenmill::TOKENMILL_ISA
