// Writes one token's key and value into a cache block (kv_layout.h).
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

// One token's key or value, as the cache stores it.
struct EncodedRow {
  alignas(64) uint8_t elements[kMaxHeadDim * sizeof(float)];
  uint16_t scales[kMaxHeadDim / kKvGroup + kLanes];

  EncodedRow(const KvLayout& layout, const float* row) {
    for (int group = 0; group < layout.groups(); group++) {
      const int first = group * kKvGroup;
      Floats values[kKvGroup / kLanes];
      Ints peak{};
      for (int v = 0; v < kKvGroup / kLanes; v++) {
        values[v] = load_first(row + first + v * kLanes, layout.head_dim - first - v * kLanes, 0);
        peak = max_magnitude(peak, values[v]);
      }
      Floats inverse{};
      if (layout.type == KvType::kQ8) {
        store_halves(scales + group, splat(reduce_magnitude(peak) / 127));
        const Floats scale = splat_half(scales + group);
        inverse = scale > 0.0f ? 1.0f / scale : Floats{};
      }
      for (int v = 0; v < kKvGroup / kLanes; v++) {
        uint8_t* to = elements + (first + v * kLanes) * layout.element_bytes();
        if (layout.type == KvType::kF32) store(to, values[v]);
        if (layout.type == KvType::kF16) store_halves(to, values[v]);
        if (layout.type == KvType::kQ8)
          store_int8(to, round_to_ints(max(min(values[v] * inverse, splat(127)), splat(-127))));
      }
    }
  }
};

template <class Element>
TOKENMILL_INLINE void store_column(const void* elements, int count, int slot, uint8_t* to) {
  for (int i = 0; i < count; i++)
    store(to + (i * kBlockTokens + slot) * sizeof(Element), load<Element>(static_cast<const Element*>(elements) + i));
}

inline void store_kv(const KvLayout& layout, const float* key, const float* value, int slot, uint8_t* head) {
  const EncodedRow keys(layout, key), values(layout, value);
  const int row_bytes = layout.padded_dim() * layout.element_bytes();
  std::memcpy(head + layout.values_offset() + slot * row_bytes, values.elements, row_bytes);
  if (layout.type == KvType::kF32) return store_column<uint32_t>(keys.elements, layout.head_dim, slot, head);
  if (layout.type == KvType::kF16) return store_column<uint16_t>(keys.elements, layout.head_dim, slot, head);
  store_column<uint8_t>(keys.elements, layout.head_dim, slot, head);
  store_column<uint16_t>(keys.scales, layout.groups(), slot, head + layout.key_scales_offset());
  std::memcpy(head + layout.value_scales_offset() + slot * layout.groups() * 2, values.scales, layout.groups() * 2);
}

}  // namespace tokenmill::TOKENMILL_ISA
