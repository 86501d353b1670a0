// Attention over the paged cache (kv_layout.h), which is read in place whatever its type.
//
// Positions are cut into spans at fixed multiples of kSpanTokens. Each span gets its own softmax, and spans are merged
// in order, so it does not matter whether one thread does them all or several share them. Within a span, scores and
// weighted values are two small matrix products in which every loaded key or value serves several query rows.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kQueryRows = 6;
constexpr int kSpanBlocks = kSpanTokens / kBlockTokens;

// How many vectors of sums a query row gets, leaving registers for the operands.
constexpr int vectors_per_row(int rows) { return rows * 4 <= kRegisters - 4 ? 4 : 2; }

template <KvType kType>
TOKENMILL_INLINE Floats load_cached(const uint8_t* array, int index) {
  if constexpr (kType == KvType::kF32) return load(array + 4 * index);
  if constexpr (kType == KvType::kF16) return load_halves(array + 2 * index);
  return to_floats(load_int8(array + index));
}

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

// kRows query rows against the first `length` tokens of one span.
template <KvType kType, int kRows>
struct SpanAttention {
  static constexpr int kVectors = vectors_per_row(kRows);
  static constexpr int kElementBytes = KvLayout{kType, 0}.element_bytes();

  const KvLayout layout;
  const uint8_t* const* blocks;  // [kSpanBlocks]
  const int length;
  alignas(64) float scores[kRows][kSpanTokens];

  SpanAttention(int head_dim, const uint8_t* const* blocks, int length)
      : layout{kType, head_dim}, blocks(blocks), length(length) {}

  // `visible[r]` tokens of the span count for row r.
  void run(const float* queries, const int* visible, float* partials) {
    for (int token = 0; token < length; token += kVectors * kLanes) score(queries, token);
    for (int r = 0; r < kRows; r++) soften(scores[r], visible[r], partials + r * partial_floats(layout));
    int dim = 0;
    for (; dim + kVectors * kLanes <= layout.padded_dim(); dim += kVectors * kLanes) weigh<kVectors>(dim, partials);
    for (; dim < layout.padded_dim(); dim += kLanes) weigh<1>(dim, partials);
  }

 private:
  TOKENMILL_INLINE void score(const float* queries, int first_token) {
    const uint8_t* block[kVectors];
    int slot[kVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; v++) {
      block[v] = blocks[(first_token + v * kLanes) / kBlockTokens];
      slot[v] = v * kLanes % kBlockTokens + (kVectors * kLanes < kBlockTokens ? first_token % kBlockTokens : 0);
    }
    Floats sums[kRows][kVectors] = {};
    for (int dim = 0; dim < layout.head_dim; dim++) {
      Floats keys[kVectors];
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; v++) {
        keys[v] = load_cached<kType>(block[v], dim * kBlockTokens + slot[v]);
        if constexpr (kType == KvType::kQ8)
          keys[v] *= load_halves(block[v] + layout.key_scales_offset() + (dim / kKvGroup * kBlockTokens + slot[v]) * 2);
        // The same block's values are needed next.
        if (slot[v] == 0)
          __builtin_prefetch(block[v] + layout.values_offset() + dim * kBlockTokens * kElementBytes, 0, 2);
      }
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; r++) {
        const Floats query = splat(queries[r * layout.head_dim + dim]);
        TOKENMILL_UNROLL
        for (int v = 0; v < kVectors; v++) sums[r][v] = fma(query, keys[v], sums[r][v]);
      }
    }
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; r++) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; v++) store(&scores[r][first_token + v * kLanes], sums[r][v]);
    }
  }

  // Hidden tokens get a weight of exactly 0, so that a row's sums do not depend on how far its neighbours see.
  TOKENMILL_INLINE void soften(float* row, int visible, float* partial) const {
    for (int i = visible / kLanes * kLanes; i < length; i += kLanes)
      store(row + i, keep_first(load(row + i), visible - i, -kInfinity));
    Floats highest = splat(-kInfinity), sum{};
    for (int i = 0; i < length; i += kLanes) highest = max(highest, load(row + i));
    const float shift = reduce_max(highest);
    for (int i = 0; i < length; i += kLanes) {
      const Floats weight = exp(load(row + i) - shift);
      store(row + i, weight);
      sum += weight;
    }
    partial[layout.padded_dim()] = shift;
    partial[layout.padded_dim() + 1] = reduce_add(sum);
  }

  template <int kWidth>
  TOKENMILL_INLINE void weigh(int first_dim, float* partials) const {
    Floats sums[kRows][kWidth] = {};
    for (int token = 0; token < length; token++) {
      const uint8_t* block = blocks[unsigned(token) / kBlockTokens];
      const int slot = unsigned(token) % kBlockTokens;
      const uint8_t* row = block + layout.values_offset() + (slot * layout.padded_dim() + first_dim) * kElementBytes;
      Floats values[kWidth];
      TOKENMILL_UNROLL
      for (int v = 0; v < kWidth; v++) {
        values[v] = load_cached<kType>(row, v * kLanes);
        if constexpr (kType == KvType::kQ8)
          values[v] *= splat_half(block + layout.value_scales_offset() +
                                  (slot * layout.groups() + (first_dim + v * kLanes) / kKvGroup) * 2);
      }
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; r++) {
        const Floats weight = splat(scores[r][token]);
        TOKENMILL_UNROLL
        for (int v = 0; v < kWidth; v++) sums[r][v] = fma(weight, values[v], sums[r][v]);
      }
    }
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; r++) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kWidth; v++)
        store(partials + r * partial_floats(layout) + first_dim + v * kLanes, sums[r][v]);
    }
  }
};

// Picks the instance for `rows` rows, from kRows down.
template <KvType kType, int kRows = kQueryRows>
void attend_rows(int rows, int head_dim, const uint8_t* const* blocks, const float* queries, const int* visible,
                 float* partials) {
  if constexpr (kRows > 1)
    if (rows < kRows) return attend_rows<kType, kRows - 1>(rows, head_dim, blocks, queries, visible, partials);
  SpanAttention<kType, kRows>(head_dim, blocks, visible[kRows - 1]).run(queries, visible, partials);
}

inline void attend_span(const QueryTile& tile, int span, float* partials) {
  const int start = span * kSpanTokens, last_block = tile.positions[tile.rows - 1] / kBlockTokens;
  const uint8_t* blocks[kSpanBlocks];
  for (int i = 0; i < kSpanBlocks; i++) {
    // Scores are computed a few blocks at a time. Past the sequence's end any block will do: they are masked.
    const int index = span * kSpanBlocks + i;
    blocks[i] = tile.cache + tile.blocks[index < last_block ? index : last_block] * tile.block_stride;
  }
  const auto attend = tile.layout.type == KvType::kF32   ? attend_rows<KvType::kF32>
                      : tile.layout.type == KvType::kF16 ? attend_rows<KvType::kF16>
                                                         : attend_rows<KvType::kQ8>;
  int row = 0;
  while (row < tile.rows && tile.positions[row] < start) row++;
  for (; row < tile.rows; row += kQueryRows) {
    const int rows = tile.rows - row < kQueryRows ? tile.rows - row : kQueryRows;
    int visible[kQueryRows];
    for (int r = 0; r < rows; r++) {
      const int seen = tile.positions[row + r] + 1 - start;
      visible[r] = seen < kSpanTokens ? seen : kSpanTokens;
    }
    attend(rows, tile.layout.head_dim, blocks, tile.queries + row * tile.layout.head_dim, visible,
           partials + row * partial_floats(tile.layout));
  }
}

inline void merge_partial(const KvLayout& layout, const float* later, float* total) {
  const int dim = layout.padded_dim();
  const float highest = total[dim] > later[dim] ? total[dim] : later[dim];
  const Floats keep = exp(splat(total[dim] - highest)), take = exp(splat(later[dim] - highest));
  for (int i = 0; i < dim; i += kLanes) store(total + i, fma(load(later + i), take, load(total + i) * keep));
  total[dim] = highest;
  total[dim + 1] = total[dim + 1] * keep[0] + later[dim + 1] * take[0];
}

}  // namespace tokenmill::TOKENMILL_ISA
