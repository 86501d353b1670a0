// These are the primitives of vector.h for AVX-512, with or without VNNI.
#pragma once

// GCC 12 takes the deliberately undefined registers inside its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/simd/types.h"

namespace tokenmill::TOKENMILL_ISA {

TOKENMILL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TOKENMILL_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
TOKENMILL_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
TOKENMILL_INLINE Ints round_to_ints(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }

TOKENMILL_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
TOKENMILL_INLINE Floats splat_half(const void* from) { return _mm512_cvtph_ps(_mm256_set1_epi16(load<int16_t>(from))); }
TOKENMILL_INLINE Words splat_quad(const int8_t* codes) { return load<uint32_t>(codes) - Words{}; }
TOKENMILL_INLINE Words load_uint16(const void* from) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
TOKENMILL_INLINE Ints load_int8(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
TOKENMILL_INLINE void store_halves(void* to, Floats x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
TOKENMILL_INLINE void store_int8(void* to, Ints x) { store(to, _mm512_cvtsepi32_epi8(__m512i(x))); }

TOKENMILL_INLINE float reduce_add(Floats x) { return _mm512_reduce_add_ps(x); }
TOKENMILL_INLINE float reduce_max(Floats x) { return _mm512_reduce_max_ps(x); }
TOKENMILL_INLINE int32_t reduce_max(Ints x) { return _mm512_reduce_max_epi32(__m512i(x)); }

TOKENMILL_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

TOKENMILL_INLINE Words gather(const uint32_t* table, Words indices) {
  return Words(_mm512_i32gather_epi32(__m512i(indices), table, 4));
}

#ifdef __AVX512VNNI__
#define TOKENMILL_HAS_BYTE_DOT
// Multiplies four quads of codes by 16 inputs.
TOKENMILL_INLINE Ints add_byte_dots(Ints sum, const Words* codes, const int8_t* inputs) {
  TOKENMILL_UNROLL
  for (int i = 0; i < 4; i++)
    sum = Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes[i]), __m512i(splat_quad(inputs + 4 * i))));
  return sum;
}
#else
TOKENMILL_INLINE HalfWords pair_products(Words codes, Words inputs) {
  return HalfWords(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
}
TOKENMILL_INLINE Ints add_pairs(HalfWords x) { return Ints(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1))); }
#endif

TOKENMILL_INLINE Words load_int8_pairs(const void* from) { return Words(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
TOKENMILL_INLINE void store_int16(void* to, Ints x) { store(to, _mm512_cvtsepi32_epi16(__m512i(x))); }
TOKENMILL_INLINE Ints add_short_dots(Ints sum, Words pairs, const int16_t* pair) {
  const __m512i both = _mm512_set1_epi32(load<int32_t>(pair));
#ifdef __AVX512VNNI__
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(pairs), both));
#else
  return settled(Ints(_mm512_add_epi32(__m512i(sum), _mm512_madd_epi16(__m512i(pairs), both))));
#endif
}

}  // namespace tokenmill::TOKENMILL_ISA
