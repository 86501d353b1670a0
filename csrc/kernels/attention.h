// Attention over the paged cache (kv_layout.h), which is read in place whatever its type.
//
// Positions are cut into spans at fixed multiples of kSpanTokens. Each span gets its own softmax, and spans are merged
// in order, so it does not matter whether one thread does them all or several share them.
#pragma once

#include "kernels/float_attention.h"
#include "kernels/integer_attention.h"

namespace tokenmill::TOKENMILL_ISA {

inline void attend_span(const QueryTile& tile, int span, const UpcomingKeys& upcoming, float* partials) {
  const int start = span * kSpanTokens;
  SpanBlocks blocks;
  find_blocks(tile.head, start, {tile.rows[0].seen.first, tile.rows[tile.count - 1].seen.end}, blocks.own);
  find_blocks(upcoming.head, upcoming.keys.first, upcoming.keys, blocks.upcoming);
  int row = 0, end = tile.count;
  while (row < end && !tile.rows[row].seen.touches(span)) row++;
  while (row < end && !tile.rows[end - 1].seen.touches(span)) end--;
  switch (tile.head.layout.type) {
    case KvType::kF32:
      return attend_in_floats<KvType::kF32>(tile, row, end, start, blocks, partials);
    case KvType::kF16:
      return attend_in_floats<KvType::kF16>(tile, row, end, start, blocks, partials);
    case KvType::kQ16:
      return attend_in_integers<KvType::kQ16>(tile, row, end, start, blocks, partials);
    case KvType::kQ8:
      return attend_in_integers<KvType::kQ8>(tile, row, end, start, blocks, partials);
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
