// Writes one token's key and value into a cache block (kv_layout.h), and rounds queries to meet integer keys.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

// A scale so small that its inverse could overflow rounds everything to 0.
TOKENMILL_INLINE float invert_scale(float scale) { return scale > 0x1p-126f ? 1 / scale : 0; }

TOKENMILL_INLINE float peak_of(const float* row, int count) {
  Ints peak{};
  for (int i = 0; i < count; i += kLanes) peak = max_magnitude(peak, load_first(row + i, count - i, 0));
  return reduce_magnitude(peak);
}

// The codes are padded with zeros to whole squares.
TOKENMILL_INLINE void round_to_codes(const float* row, int count, float scale, float max_code, int16_t* codes) {
  const float inverse = invert_scale(scale);
  for (int i = 0; i < round_up(count, kBlockTokens); i += kLanes) {
    const Floats scaled = load_first(row + i, count - i, 0) * inverse;
    store_int16(codes + i, round_to_ints(max(min(scaled, splat(max_code)), splat(-max_code))));
  }
}

// Rounds a query or a key to 16 bits, as finely as kMaxCodeLength allows, and gives the scale.
inline float round_for_scoring(const float* row, int count, int16_t* codes) {
  const float peak = peak_of(row, count), inverse_peak = invert_scale(peak);
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load_first(row + i, count - i, 0) * inverse_peak;
    squares = fma(x, x, squares);
  }
  const float by_length = __builtin_sqrtf(reduce_add(squares)) / kMaxCodeLength, by_peak = 1.0f / INT16_MAX;
  const float scale = peak * (by_length > by_peak ? by_length : by_peak);
  round_to_codes(row, count, scale, INT16_MAX, codes);
  return scale;
}

// `scales` is the token's scale for the first group.
inline void round_to_q8(const KvLayout& layout, const float* row, int16_t* codes, uint8_t* scales) {
  for (int first = 0; first < layout.head_dim; first += layout.group_dim(), scales += kBlockTokens * sizeof(uint16_t)) {
    const int count = layout.head_dim - first < layout.group_dim() ? layout.head_dim - first : layout.group_dim();
    uint16_t halves[kLanes];
    store_halves(halves, splat(peak_of(row + first, count) / INT8_MAX));
    store(scales, halves[0]);
    round_to_codes(row + first, count, splat_half(halves)[0], INT8_MAX, codes + first);
  }
}

template <class Code>
void store_codes(const KvLayout& layout, const int16_t* key, const int16_t* value, int slot, uint8_t* head) {
  Code* keys = reinterpret_cast<Code*>(head) + 2 * slot;
  for (int dim = 0; dim < layout.padded_dim(); dim += 2) {
    keys[dim * kBlockTokens] = key[dim];
    keys[dim * kBlockTokens + 1] = key[dim + 1];
  }
  Code* values = reinterpret_cast<Code*>(head + layout.values_offset()) + slot / 2 * 2 * kBlockTokens + slot % 2;
  for (int first = 0; first < layout.padded_dim(); first += kBlockTokens)
    for (int dim = 0; dim < kBlockTokens; dim++) values[first * kBlockTokens + 2 * dim] = value[first + dim];
}

inline void store_integers(const KvLayout& layout, const float* key, const float* value, int slot, uint8_t* head) {
  int16_t key_codes[kMaxHeadDim], value_codes[kMaxHeadDim];
  uint8_t *key_scales = head + layout.key_scale_offset(0, slot),
          *value_scales = head + layout.value_scale_offset(0, slot);
  if (layout.type == KvType::kQ8) {
    round_to_q8(layout, key, key_codes, key_scales);
    round_to_q8(layout, value, value_codes, value_scales);
    return store_codes<int8_t>(layout, key_codes, value_codes, slot, head);
  }
  constexpr float kMaxCode = max_value_code(KvType::kQ16);
  const float value_scale = peak_of(value, layout.head_dim) / kMaxCode;
  round_to_codes(value, layout.head_dim, value_scale, kMaxCode, value_codes);
  store(value_scales, value_scale);
  store(key_scales, round_for_scoring(key, layout.head_dim, key_codes));
  store_codes<int16_t>(layout, key_codes, value_codes, slot, head);
}

// An Element holds the bits of an F32 or an F16.
template <class Element>
void store_floats(const KvLayout& layout, const float* key, const float* value, int slot, uint8_t* head) {
  const auto narrow_row = [&](const float* row, Element* out) {
    for (int i = 0; i < layout.padded_dim(); i += kLanes) {
      const Floats x = load_first(row + i, layout.head_dim - i, 0);
      sizeof(Element) == sizeof(float) ? store(out + i, x) : store_halves(out + i, x);
    }
  };
  narrow_row(value, reinterpret_cast<Element*>(head + layout.values_offset()) + slot * layout.padded_dim());
  Element keys[kMaxHeadDim];
  narrow_row(key, keys);
  for (int dim = 0; dim < layout.head_dim; dim++)
    store(head + (dim * kBlockTokens + slot) * sizeof(Element), keys[dim]);
}

inline void store_kv(const KvLayout& layout, const float* key, const float* value, int slot, uint8_t* head) {
  if (layout.is_integer()) return store_integers(layout, key, value, slot, head);
  if (layout.type == KvType::kF16) return store_floats<uint16_t>(layout, key, value, slot, head);
  store_floats<uint32_t>(layout, key, value, slot, head);
}

}  // namespace tokenmill::TOKENMILL_ISA
