// These are the primitives of vector.h for AVX2 with FMA and F16C, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

#include "kernels/simd/types.h"

namespace tokenmill::TOKENMILL_ISA {

TOKENMILL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TOKENMILL_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TOKENMILL_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
TOKENMILL_INLINE Ints round_to_ints(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }

TOKENMILL_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TOKENMILL_INLINE Floats splat_half(const void* from) { return _mm256_cvtph_ps(_mm_set1_epi16(load<int16_t>(from))); }
// As a float, a broadcast is only a load. As an integer it also takes an arithmetic unit on Zen 3, which slows products
// by a sixth.
TOKENMILL_INLINE Words splat_quad(const int8_t* codes) { return Words(_mm256_set1_ps(load<float>(codes))); }
TOKENMILL_INLINE Words load_uint16(const void* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
TOKENMILL_INLINE Ints load_int8(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
TOKENMILL_INLINE void store_halves(void* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
TOKENMILL_INLINE void store_int8(void* to, Ints x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

template <class Vector, class Combine>
TOKENMILL_INLINE auto reduce(Vector x, Combine combine) {
  x = combine(x, Vector(_mm256_permute2f128_ps(__m256(x), __m256(x), 1)));
  x = combine(x, Vector(_mm256_permute_ps(__m256(x), 0b01001110)));
  return combine(x, Vector(_mm256_permute_ps(__m256(x), 0b10110001)))[0];
}
TOKENMILL_INLINE float reduce_add(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
TOKENMILL_INLINE float reduce_max(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}
TOKENMILL_INLINE int32_t reduce_max(Ints x) {
  return reduce(x, [](Ints a, Ints b) { return a > b ? a : b; });
}

TOKENMILL_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

TOKENMILL_INLINE Words gather(const uint32_t* table, Words indices) {
  return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices), 4));
}

#ifdef __AVXVNNI__
#define TOKENMILL_HAS_BYTE_DOT
// Multiplies four quads of codes by 16 inputs.
TOKENMILL_INLINE Ints add_byte_dots(Ints sum, const Words* codes, const int8_t* inputs) {
  TOKENMILL_UNROLL
  for (int i = 0; i < 4; i++)
    sum = Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes[i]), __m256i(splat_quad(inputs + 4 * i))));
  return sum;
}
#else
TOKENMILL_INLINE HalfWords pair_products(Words codes, Words inputs) {
  return HalfWords(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)));
}
TOKENMILL_INLINE Ints add_pairs(HalfWords x) { return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1))); }
#endif

TOKENMILL_INLINE Words load_int8_pairs(const void* from) { return Words(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
TOKENMILL_INLINE void store_int16(void* to, Ints x) {
  store(to, _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
TOKENMILL_INLINE Ints add_short_dots(Ints sum, Words pairs, const int16_t* pair) {
  const __m256i both = __m256i(_mm256_set1_ps(load<float>(pair)));
#ifdef __AVXVNNI__
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(pairs), both));
#else
  return settled(Ints(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(pairs), both))));
#endif
}

}  // namespace tokenmill::TOKENMILL_ISA
