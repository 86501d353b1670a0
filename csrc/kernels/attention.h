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

// The part of a range that lies in the span from `start` on, counted from there.
TOKENMILL_INLINE KeyRange within_span(KeyRange range, int start) {
  return {range.first > start ? range.first - start : 0,
          range.end - start < kSpanTokens ? range.end - start : kSpanTokens};
}

// Caps and biases one row's scores for the span from `start` on.
[[gnu::noinline]] inline void adjust_scores(const QueryTile& tile, const QueryRow row, int start, float* scores) {
  const KeyRange seen = within_span(row.seen, start);
  const float cap = tile.soft_cap;
  const int lowest = -tile.bias_reach - kBiasPadding, highest = tile.bias_reach;
  for (int i = seen.first / kLanes * kLanes; i < seen.end; i += kLanes) {
    const int distance = start + i - row.position;
    Floats x = load(scores + i);
    if (cap != 0) x = soft_cap(x, cap);
    if (row.slope != 0) x -= row.slope * abs(to_floats(lane_numbers() + distance));
    if (row.distance_bias)
      x += load(row.distance_bias + (distance < lowest ? lowest : distance < highest ? distance : highest));
    store(scores + i, x);
  }
}

struct SpanBlocks {
  const uint8_t* own[kSpanBlocks];
  const uint8_t* upcoming[kSpanBlocks];
};

// Finds a span's length of blocks from `start` on. The sequence may hold none outside the keys, and there any block
// will do, because its scores are masked.
TOKENMILL_INLINE void find_blocks(const CachedHead& head, int start, KeyRange keys, const uint8_t** blocks) {
  const int first = keys.first / kBlockTokens, last = (keys.end - 1) / kBlockTokens;
  for (int i = 0, index = start / kBlockTokens; i < kSpanBlocks; i++, index++)
    blocks[i] = head.block(index < first ? first : index < last ? index : last);
}

// kRows query rows against the tokens of one span that any of them sees.
template <KvType kType, int kRows>
struct SpanAttention {
  static constexpr int kVectors = vectors_per_row(kRows);
  static constexpr int kRunTokens = kVectors * kLanes;
  static constexpr int kElementBytes = KvLayout{kType, 0}.element_bytes();

  const KvLayout layout;
  const SpanBlocks& blocks;
  const KeyRange tokens;
  alignas(64) float scores[kRows][kSpanTokens];

  SpanAttention(int head_dim, const SpanBlocks& blocks, KeyRange tokens)
      : layout{kType, head_dim}, blocks(blocks), tokens(tokens) {}

  void run(const QueryTile& tile, int first_row, int start, float* partials) {
    const QueryRow* rows = tile.rows + first_row;
    for (int token = tokens.first / kRunTokens * kRunTokens; token < tokens.end; token += kRunTokens)
      score(tile.queries + first_row * layout.head_dim, token);
    TOKENMILL_NO_UNROLL
    for (int r = 0; r < kRows; r++) {
      if (tile.soft_cap != 0 || rows[r].slope != 0 || rows[r].distance_bias)
        adjust_scores(tile, rows[r], start, scores[r]);
      soften(scores[r], within_span(rows[r].seen, start), partials + r * partial_floats(layout));
    }
    int dim = 0;
    for (; dim + kVectors * kLanes <= layout.padded_dim(); dim += kVectors * kLanes) weigh<kVectors>(dim, partials);
    if constexpr (kVectors > 2)
      for (; dim + 2 * kLanes <= layout.padded_dim(); dim += 2 * kLanes) weigh<2>(dim, partials);
    for (; dim < layout.padded_dim(); dim += kLanes) weigh<1>(dim, partials);
  }

 private:
  TOKENMILL_INLINE void score(const float* queries, int first_token) {
    const uint8_t* block[kVectors];
    int slot[kVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; v++) {
      block[v] = blocks.own[(first_token + v * kLanes) / kBlockTokens];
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
  TOKENMILL_INLINE void soften(float* row, KeyRange seen, float* partial) const {
    const int first = tokens.first / kLanes * kLanes, end = tokens.end;
    for (int i = first; i < seen.first; i += kLanes)
      store(row + i, lane_numbers() < seen.first - i ? splat(-kInfinity) : load(row + i));
    for (int i = seen.end / kLanes * kLanes; i < end; i += kLanes)
      store(row + i, keep_first(load(row + i), seen.end - i, -kInfinity));
    Floats highest = splat(-kInfinity), sum{};
    for (int i = first; i < end; i += kLanes) highest = max(highest, load(row + i));
    const float shift = reduce_max(highest);
    for (int i = first; i < end; i += kLanes) {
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
    for (int token = tokens.first; token < tokens.end; token++) {
      const int index = unsigned(token) / kBlockTokens, slot = unsigned(token) % kBlockTokens;
      const int offset = (slot * layout.padded_dim() + first_dim) * kElementBytes;
      const uint8_t *block = blocks.own[index], *row = block + layout.values_offset() + offset;
      // A byte of the upcoming keys for each byte of these values, so that memory is never idle.
      // Prefetching more than that gains nothing on Zen 4.
      for (int line = 0; line < kWidth * kLanes * kElementBytes; line += 64)
        __builtin_prefetch(blocks.upcoming[index] + offset + line, 0, 2);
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
void attend_rows(const QueryTile& tile, int first_row, int rows, int start, const SpanBlocks& blocks, float* partials) {
  if constexpr (kRows > 1)
    if (rows < kRows) return attend_rows<kType, kRows - 1>(tile, first_row, rows, start, blocks, partials);
  const KeyRange seen{tile.rows[first_row].seen.first, tile.rows[first_row + kRows - 1].seen.end};
  SpanAttention<kType, kRows>(tile.head.layout.head_dim, blocks, within_span(seen, start))
      .run(tile, first_row, start, partials);
}

inline void attend_span(const QueryTile& tile, int span, const UpcomingKeys& upcoming, float* partials) {
  const KvLayout layout = tile.head.layout;
  SpanBlocks blocks;
  find_blocks(tile.head, span * kSpanTokens, {tile.rows[0].seen.first, tile.rows[tile.count - 1].seen.end}, blocks.own);
  find_blocks(upcoming.head, upcoming.keys.first, upcoming.keys, blocks.upcoming);
  const auto attend = layout.type == KvType::kF32   ? attend_rows<KvType::kF32>
                      : layout.type == KvType::kF16 ? attend_rows<KvType::kF16>
                                                    : attend_rows<KvType::kQ8>;
  int row = 0, end = tile.count;
  while (row < end && !tile.rows[row].seen.touches(span)) row++;
  while (row < end && !tile.rows[end - 1].seen.touches(span)) end--;
  for (; row < end; row += kQueryRows)
    attend(tile, row, end - row, span * kSpanTokens, blocks, partials + row * partial_floats(layout));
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
