// One span of attention over a Q16 or Q8 cache. On x86, 16-bit integers multiply twice as fast as floats.
//
// Queries arrive rounded to 16 bits, and meet the keys' codes. Each weight of the softmax takes on its token's value
// scale, is rounded to 16 bits in turn, and meets the values' codes. Both are the same product of a few rows with the
// squares of kv_layout.h. Integer sums are exact, so their order is free.
#pragma once

#include "kernels/attention_span.h"
#include "kernels/kv_store.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kSumVectors = kRegisters == 32 ? 4 : 2;  // A row gets this many, which leaves registers for the operands.

// exp(x) for x <= 0, within 4 parts in a million, which is less than a weight loses in rounding. It is exactly 0 under
// -44, so masked tokens weigh nothing and no weight is subnormal. NaN stays NaN.
TOKENMILL_INLINE Floats rough_exp(Floats x) {
  constexpr float kShift = 0x1.8p23f + 64;
  const Floats power = max(splat(-64), x * 1.44269504f);
  const Floats shifted = power + kShift;  // Its low bits are round(power) + 64.
  const Floats rest = power - (shifted - kShift);
  constexpr float kSeries[] = {0.0559178599f, 0.240247450f, 0.693121815f, 0.999999261f};
  Floats series = splat(0.00957009667f * 0x1p63f);
  for (float term : kSeries) series = fma(series, rest, splat(term * 0x1p63f));
  return series * Floats(Words(shifted) << 23);
}

// Fetches the upcoming span at an even pace while this one is multiplied, so that memory is never idle.
//
// It takes several blocks side by side, because the processor's own prefetcher runs ahead in each page that is being
// read. On Ice Lake, decoding attends 1.25 times as fast with 8 or 16 of them as with one, and 1.16 times with 4.
class SpanPrefetcher {
 public:
  // Each square of this span will be multiplied `passes` times.
  SpanPrefetcher(const KvLayout& layout, const uint8_t* const* blocks, int passes)
      : blocks_(blocks),
        end_(blocks + kSpanBlocks),
        head_bytes_(layout.head_bytes()),
        passes_(passes),
        owed_bytes_(kSpanBlocks * (head_bytes_ - layout.key_scale_offset(0, 0))) {}

  // Call this whenever kBytes of this span have been multiplied.
  template <int kBytes>
  TOKENMILL_INLINE void advance() {
    if (--countdown_ > 0) return;
    countdown_ = passes_;
    for (owed_bytes_ += kBytes; owed_bytes_ > 0 && blocks_ != end_; owed_bytes_ -= kStreams * 64) {
      TOKENMILL_UNROLL
      for (int stream = 0; stream < kStreams; stream++) __builtin_prefetch(blocks_[stream] + offset_, 0, 2);
      if ((offset_ += 64) < head_bytes_) continue;
      offset_ = 0;
      blocks_ += kStreams;
    }
  }

 private:
  static constexpr int kStreams = 8;
  static_assert(kSpanBlocks % kStreams == 0);

  const uint8_t *const *blocks_, *const *end_;
  int head_bytes_, passes_;
  int owed_bytes_;  // The scales are owed from the start, because no call to advance() stands for them.
  int offset_ = 0, countdown_ = 1;
};

// The sums of kRows rows with kWidth vectors of columns.
template <KvType kType, int kRows, int kWidth>
struct SquareProduct {
  static constexpr int kElementBytes = KvLayout{kType, 0}.element_bytes();
  Ints sums[kRows][kWidth] = {};

  // Where a column of a square starts.
  static constexpr int offset(int square, int column) {
    return (square * kSquareElements + 2 * column) * kElementBytes;
  }

  // Adds 16 codes of each row, times the squares that start `skip` bytes after each of `columns`.
  TOKENMILL_INLINE void add(const int16_t* rows, size_t row_stride, const uint8_t* const* columns, size_t skip,
                            SpanPrefetcher& prefetcher) {
    prefetcher.advance<kWidth * kLanes * kBlockTokens * kElementBytes>();
    TOKENMILL_UNROLL
    for (int pair = 0; pair < kBlockTokens / 2; pair++) {
      Words codes[kWidth];
      TOKENMILL_UNROLL
      for (int v = 0; v < kWidth; v++) {
        const uint8_t* from = columns[v] + skip + offset(0, pair * kBlockTokens);
        codes[v] = kType == KvType::kQ8 ? load_int8_pairs(from) : load<Words>(from);
      }
      TOKENMILL_UNROLL
      for (int r = 0; r < kRows; r++) {
        TOKENMILL_UNROLL
        for (int v = 0; v < kWidth; v++)
          sums[r][v] = add_short_dots(sums[r][v], codes[v], rows + r * row_stride + 2 * pair);
      }
    }
  }
};

// Up to kQueryRows query rows against the tokens of one span that any of them sees.
template <KvType kType>
class IntegerAttention {
 public:
  IntegerAttention(const QueryTile& tile, int start, const SpanBlocks& blocks, int passes)
      : tile_(tile),
        layout_{kType, tile.head.layout.head_dim},
        start_(start),
        blocks_(blocks),
        prefetcher_(layout_, blocks.upcoming, passes) {}

  // Picks the instance for `count` rows, from kRows down.
  template <int kRows = kQueryRows>
  void run(int first_row, int count, float* partials) {
    if constexpr (kRows > 1)
      if (count < kRows) return run<kRows - 1>(first_row, count, partials);
    constexpr int kRun = kSumVectors * kLanes;
    const QueryRow* rows = tile_.rows + first_row;
    tokens_ = seen_by(rows, kRows, start_);
    for (int token = tokens_.first / kRun * kRun; token < tokens_.end; token += kRun) score<kRows>(first_row, token);
    for (int r = 0; r < kRows; r++) soften(rows[r], scores_[r], partials + r * partial_floats(layout_));
    for (int group = 0; group < layout_.groups(); group++) {
      round_weights(kRows, group);
      int dim = group * layout_.group_dim();
      for (; dim + kRun <= group_end(group); dim += kRun) weigh<kRows, kSumVectors>(dim, partials);
      if constexpr (kRun > 2 * kBlockTokens)
        for (; dim + 2 * kLanes <= group_end(group); dim += 2 * kLanes) weigh<kRows, 2>(dim, partials);
      if constexpr (kRun > kBlockTokens)
        for (; dim < group_end(group); dim += kLanes) weigh<kRows, 1>(dim, partials);
    }
  }

 private:
  static TOKENMILL_INLINE Floats load_scales(const uint8_t* from) {
    return kType == KvType::kQ8 ? load_halves(from) : load(from);
  }

  TOKENMILL_INLINE int group_end(int group) const {
    return group + 1 < layout_.groups() ? (group + 1) * layout_.group_dim() : layout_.padded_dim();
  }

  template <int kRows>
  TOKENMILL_INLINE void score(int first_row, int first_token) {
    using Product = SquareProduct<kType, kRows, kSumVectors>;
    const int16_t* queries = tile_.codes + first_row * layout_.padded_dim();
    const uint8_t *keys[kSumVectors], *scales[kSumVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kSumVectors; v++) {
      const unsigned token = first_token + v * kLanes;
      keys[v] = blocks_.own[token / kBlockTokens] + Product::offset(0, token % kBlockTokens);
      scales[v] = blocks_.own[token / kBlockTokens] + layout_.key_scale_offset(0, token % kBlockTokens);
    }
    for (int group = 0; group < layout_.groups(); group++) {
      Product product;
      for (int dim = group * layout_.group_dim(), end = group_end(group); dim < end; dim += kBlockTokens)
        product.add(queries + dim, layout_.padded_dim(), keys, Product::offset(dim / kBlockTokens, 0), prefetcher_);
      TOKENMILL_UNROLL
      for (int v = 0; v < kSumVectors; v++) {
        const Floats key_scales = load_scales(scales[v] + group * kBlockTokens * layout_.scale_bytes());
        TOKENMILL_UNROLL
        for (int r = 0; r < kRows; r++) {
          float* scores = &scores_[r][first_token + v * kLanes];
          const Floats part = to_floats(product.sums[r][v]) * (key_scales * tile_.rows[first_row + r].code_scale);
          store(scores, kType == KvType::kQ8 && group > 0 ? load(scores) + part : part);
        }
      }
    }
  }

  [[gnu::noinline]] void soften(const QueryRow& row, float* scores, float* partial) const {
    const float highest = finish_scores(tile_, row, start_, tokens_, scores);
    Floats sum{};
    for (int i = tokens_.first / kLanes * kLanes, end = tokens_.end; i < end; i += kLanes) {
      const Floats weight = rough_exp(load(scores + i) - highest);
      store(scores + i, weight);
      sum += weight;
    }
    partial[layout_.padded_dim()] = highest;
    partial[layout_.padded_dim() + 1] = reduce_add(sum);
  }

  // Gives the weights the value scales of one group, and rounds them as finely as 16 bits and the 32-bit sums allow.
  [[gnu::noinline]] void round_weights(int rows, int group) {
    constexpr float kMaxTotal = INT32_MAX / max_value_code(kType) - kSpanTokens;
    const int first = tokens_.first / kLanes * kLanes, end = tokens_.end;
    alignas(64) float value_scales[kSpanTokens];
    for (int i = first; i < end; i += kLanes) {
      const uint8_t* block = blocks_.own[unsigned(i) / kBlockTokens];
      // A slot that none of the rows sees may hold anything.
      const Floats scales = load_scales(block + layout_.value_scale_offset(group, unsigned(i) % kBlockTokens));
      store(value_scales + i, lane_numbers() < tokens_.first - i ? Floats{} : keep_first(scales, end - i, 0));
    }
    for (int r = 0; r < rows; r++) {
      Floats peak{}, total{};
      for (int i = first; i < end; i += kLanes) {
        const Floats weight = load(scores_[r] + i) * load(value_scales + i);
        peak = max(peak, weight);
        total += weight;
      }
      const float by_peak = reduce_max(peak) / INT16_MAX, by_total = reduce_add(total) / kMaxTotal;
      weight_scales_[r] = by_peak > by_total ? by_peak : by_total;
    }
    for (int r = 0; r < rows; r++) {
      const float inverse = invert_scale(weight_scales_[r]);
      for (int token : {first, end - 1})
        std::memset(weights_[r] + token / kBlockTokens * kBlockTokens, 0, kBlockTokens * sizeof(int16_t));
      for (int i = first; i < end; i += kLanes)
        store_int16(weights_[r] + i, round_to_ints(load(scores_[r] + i) * load(value_scales + i) * inverse));
    }
  }

  template <int kRows, int kWidth>
  TOKENMILL_INLINE void weigh(int first_dim, float* partials) {
    using Product = SquareProduct<kType, kRows, kWidth>;
    const size_t skip = layout_.values_offset() + Product::offset(first_dim / kBlockTokens, first_dim % kBlockTokens);
    Product product;
    for (int index = tokens_.first / kBlockTokens, end = ceil_div(tokens_.end, kBlockTokens); index < end; index++) {
      const uint8_t* values[kWidth];
      TOKENMILL_UNROLL
      for (int v = 0; v < kWidth; v++)
        values[v] = blocks_.own[index] + Product::offset(v * kLanes / kBlockTokens, v * kLanes % kBlockTokens);
      product.add(weights_[0] + index * kBlockTokens, kSpanTokens, values, skip, prefetcher_);
    }
    TOKENMILL_UNROLL
    for (int r = 0; r < kRows; r++) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kWidth; v++)
        store(partials + r * partial_floats(layout_) + first_dim + v * kLanes,
              to_floats(product.sums[r][v]) * weight_scales_[r]);
    }
  }

  const QueryTile& tile_;
  const KvLayout layout_;
  const int start_;
  const SpanBlocks& blocks_;
  SpanPrefetcher prefetcher_;
  KeyRange tokens_;
  float weight_scales_[kQueryRows];
  alignas(64) float scores_[kQueryRows][kSpanTokens];
  alignas(64) int16_t weights_[kQueryRows][kSpanTokens];
};

// The rows are shared evenly among the passes, because a pass of one or two rows mostly waits for its loads.
template <KvType kType>
void attend_in_integers(const QueryTile& tile, int row, int end, int start, const SpanBlocks& blocks, float* partials) {
  int passes = ceil_div(end - row, kQueryRows);
  IntegerAttention<kType> attention(tile, start, blocks, passes);
  for (; passes > 0; passes--) {
    const int count = ceil_div(end - row, passes);
    attention.run(row, count, partials + row * partial_floats(tile.head.layout));
    row += count;
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
