// What attention in floats and in integers share: finding a span's blocks, and adjusting and masking its scores.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kQueryRows = 6;
constexpr int kSpanBlocks = kSpanTokens / kBlockTokens;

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

// Makes a row's scores ready for the softmax, and gives the highest. `tokens` are those that any row of its product
// sees. The ones that it does not see itself get a weight of exactly 0, so that its sums do not depend on its
// neighbours.
TOKENMILL_INLINE float finish_scores(const QueryTile& tile, const QueryRow& row, int start, KeyRange tokens,
                                     float* scores) {
  if (tile.soft_cap != 0 || row.slope != 0 || row.distance_bias) adjust_scores(tile, row, start, scores);
  const KeyRange seen = within_span(row.seen, start);
  const int first = tokens.first / kLanes * kLanes;
  for (int i = first; i < seen.first; i += kLanes)
    store(scores + i, lane_numbers() < seen.first - i ? splat(-kInfinity) : load(scores + i));
  for (int i = seen.end / kLanes * kLanes; i < tokens.end; i += kLanes)
    store(scores + i, keep_first(load(scores + i), seen.end - i, -kInfinity));
  Floats highest = splat(-kInfinity);
  for (int i = first; i < tokens.end; i += kLanes) highest = max(highest, load(scores + i));
  return reduce_max(highest);
}

// The tokens of the span from `start` on that any of these rows sees.
TOKENMILL_INLINE KeyRange seen_by(const QueryRow* rows, int count, int start) {
  return within_span({rows[0].seen.first, rows[count - 1].seen.end}, start);
}

}  // namespace tokenmill::TOKENMILL_ISA
