// One span of attention over an F32 or F16 cache. Scores and weighted values are two small matrix products in float32,
// in which every loaded key or value serves several query rows.
#pragma once

#include "kernels/attention_span.h"

namespace tokenmill::TOKENMILL_ISA {

// How many vectors of sums a query row gets, leaving registers for the operands.
constexpr int vectors_per_row(int rows) { return rows * 4 <= kRegisters - 4 ? 4 : 2; }

template <KvType kType>
TOKENMILL_INLINE Floats load_cached(const uint8_t* array, int index) {
  return kType == KvType::kF32 ? load(array + 4 * index) : load_halves(array + 2 * index);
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
      const float highest = finish_scores(tile, rows[r], start, tokens, scores[r]);
      soften(scores[r], highest, partials + r * partial_floats(layout));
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

  TOKENMILL_INLINE void soften(float* row, float highest, float* partial) const {
    Floats sum{};
    for (int i = tokens.first / kLanes * kLanes; i < tokens.end; i += kLanes) {
      const Floats weight = exp(load(row + i) - highest);
      store(row + i, weight);
      sum += weight;
    }
    partial[layout.padded_dim()] = highest;
    partial[layout.padded_dim() + 1] = reduce_add(sum);
  }

  template <int kWidth>
  TOKENMILL_INLINE void weigh(int first_dim, float* partials) const {
    Floats sums[kRows][kWidth] = {};
    for (int token = tokens.first; token < tokens.end; token++) {
      const int index = unsigned(token) / kBlockTokens, slot = unsigned(token) % kBlockTokens;
      const int offset = (slot * layout.padded_dim() + first_dim) * kElementBytes;
      const uint8_t* row = blocks.own[index] + layout.values_offset() + offset;
      // A byte of the upcoming keys for each byte of these values, so that memory is never idle.
      // Prefetching more than that gains nothing on Zen 4.
      for (int line = 0; line < kWidth * kLanes * kElementBytes; line += 64)
        __builtin_prefetch(blocks.upcoming[index] + offset + line, 0, 2);
      Floats values[kWidth];
      TOKENMILL_UNROLL
      for (int v = 0; v < kWidth; v++) values[v] = load_cached<kType>(row, v * kLanes);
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
  SpanAttention<kType, kRows>(tile.head.layout.head_dim, blocks, seen_by(tile.rows + first_row, kRows, start))
      .run(tile, first_row, start, partials);
}

template <KvType kType>
void attend_in_floats(const QueryTile& tile, int row, int end, int start, const SpanBlocks& blocks, float* partials) {
  for (; row < end; row += kQueryRows)
    attend_rows<kType>(tile, row, end - row, start, blocks, partials + row * partial_floats(tile.head.layout));
}

}  // namespace tokenmill::TOKENMILL_ISA
