// These are the primitives of vector.h for 64-bit Arm with the dot-product extension: Apple's M1, Graviton2 and all
// since.
#pragma once

#include <arm_neon.h>

#include "kernels/simd/types.h"

namespace tokenmill::TOKENMILL_ISA {

TOKENMILL_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// NEON's own give NaN if either operand is, where the kernels expect `b`.
TOKENMILL_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
TOKENMILL_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
TOKENMILL_INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }

TOKENMILL_INLINE Floats widen_halves(uint16x4_t halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }
TOKENMILL_INLINE Floats load_halves(const void* from) { return widen_halves(load<uint16x4_t>(from)); }
TOKENMILL_INLINE Floats splat_half(const void* from) { return widen_halves(vdup_n_u16(load<uint16_t>(from))); }
TOKENMILL_INLINE Words splat_quad(const int8_t* codes) { return load<uint32_t>(codes) - Words{}; }
TOKENMILL_INLINE Words load_uint16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
TOKENMILL_INLINE Ints load_int8(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from))))));
}
TOKENMILL_INLINE void store_halves(void* to, Floats x) { store(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
TOKENMILL_INLINE void store_int8(void* to, Ints x) {
  const int16x4_t shorts = vqmovn_s32(x);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vqmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

TOKENMILL_INLINE float reduce_add(Floats x) { return vaddvq_f32(x); }
TOKENMILL_INLINE float reduce_max(Floats x) { return vmaxvq_f32(x); }
TOKENMILL_INLINE int32_t reduce_max(Ints x) { return vmaxvq_s32(x); }

TOKENMILL_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

TOKENMILL_INLINE Words gather(const uint32_t* table, Words indices) {
  return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

// SDOT takes both sides as signed, and picks a quad of inputs out of a register that holds four.
#define TOKENMILL_HAS_BYTE_DOT
#define TOKENMILL_SIGNED_CODES
TOKENMILL_INLINE Ints add_byte_dots(Ints sum, const Words* codes, const int8_t* inputs) {
  const int8x16_t quads = vld1q_s8(inputs);
  sum = vdotq_laneq_s32(sum, int8x16_t(codes[0]), quads, 0);
  sum = vdotq_laneq_s32(sum, int8x16_t(codes[1]), quads, 1);
  sum = vdotq_laneq_s32(sum, int8x16_t(codes[2]), quads, 2);
  return vdotq_laneq_s32(sum, int8x16_t(codes[3]), quads, 3);
}

TOKENMILL_INLINE Words load_int8_pairs(const void* from) { return Words(vmovl_s8(load<int8x8_t>(from))); }
TOKENMILL_INLINE void store_int16(void* to, Ints x) { store(to, vqmovn_s32(x)); }
TOKENMILL_INLINE Ints add_short_dots(Ints sum, Words pairs, const int16_t* pair) {
  return vmlal_n_s16(vmlal_n_s16(sum, vmovn_s32(Ints(pairs)), pair[0]), vshrn_n_s32(Ints(pairs), 16), pair[1]);
}

}  // namespace tokenmill::TOKENMILL_ISA
