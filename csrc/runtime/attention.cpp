#include "runtime/attention.h"

#include <cmath>

namespace tokenmill {
namespace {

constexpr int kTileRows = 96;       // enough rows to pay for bringing a span's keys and values into L2
constexpr int kTasksPerThread = 4;  // with fewer tiles than this, threads would wait for each other

}  // namespace

void Rotary::prepare(Step& step) {
  if (prepared_step_ == step.number) return;
  prepared_step_ = step.number;
  const int pairs = frequencies_.size();
  table_.resize(step.positions.size() * 2 * pairs);
  step.for_each_row(step.positions.size(), [&](int token) {
    for (int i = 0; i < pairs; i++) {
      const float angle = step.positions[token] * frequencies_[i];  // rounded to float, as in training
      table_[2 * token * pairs + i] = std::cos(angle);
      table_[(2 * token + 1) * pairs + i] = std::sin(angle);
    }
  });
}

void Rotary::rotate(int token, float* __restrict head) const {
  const int pairs = frequencies_.size();
  const float *cosines = &table_[2 * token * pairs], *sines = cosines + pairs;
  const auto turn = [&](int i, float& first, float& second) {
    const float x = first, y = second;
    first = x * cosines[i] - y * sines[i];
    second = y * cosines[i] + x * sines[i];
  };
  if (adjacent_pairs_) {
    for (int i = 0; i < pairs; i++) turn(i, head[2 * i], head[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; i++) turn(i, head[i], head[pairs + i]);
  }
}

// One thread's view of one tile: its rotated queries, and room for two sets of partial results.
class Attention::TileWork {
 public:
  static size_t scratch_floats(const KvLayout& layout, int rows) {
    return size_t(rows) * (2 * partial_floats(layout) + layout.head_dim + 1);
  }

  TileWork(const Attention& op, const Step& step, const Tile& tile, int thread)
      : op_(op), step_(step), tile_(tile), rows_(tile.tokens * op.group_), stride_(partial_floats(op.cache_.layout)) {
    total = step.per_thread[thread].data<float>();
    latest = total + rows_ * stride_;
    queries_ = latest + rows_ * stride_;
    positions_ = reinterpret_cast<int*>(queries_ + rows_ * op.cache_.layout.head_dim);
  }

  void gather_queries() const {
    const int head_dim = op_.cache_.layout.head_dim;
    const float scale = op_.scale_;
    for (int row = 0; row < rows_; row++) {
      const float* from = head_of(op_.query_, row);
      float* query = queries_ + row * head_dim;
      for (int i = 0; i < head_dim; i++) query[i] = from[i] * scale;
      if (op_.rotary_) op_.rotary_->rotate(token_of(row), query);
      positions_[row] = step_.positions[token_of(row)];
    }
  }

  void attend(int span, float* partials) const {
    step_.kernels.attend_span({queries_, positions_, rows_, op_.cache_.layout, op_.head_memory(tile_.kv_head),
                               op_.cache_.block_stride, step_.tables[tile_.first_token]},
                              span, partials);
  }

  void merge(int span, const float* partials, float* into) const {
    for (int row = 0; row < rows_; row++)
      if (step_.positions[token_of(row)] >= span * kSpanTokens)
        step_.kernels.merge_partial(op_.cache_.layout, partials + row * stride_, into + row * stride_);
  }

  void write_output(const float* partials) const {
    const KvLayout layout = op_.cache_.layout;
    for (int row = 0; row < rows_; row++, partials += stride_) {
      const float inverse = 1 / partials[layout.padded_dim() + 1];
      float* out = head_of(op_.output_, row);
      for (int i = 0; i < layout.head_dim; i++) out[i] = partials[i] * inverse;
    }
  }

  float *total, *latest;

 private:
  int token_of(int row) const { return tile_.first_token + row / op_.group_; }
  float* head_of(const Buffer& buffer, int row) const {
    return buffer.row(token_of(row)) + (tile_.kv_head * op_.group_ + row % op_.group_) * op_.cache_.layout.head_dim;
  }

  const Attention& op_;
  const Step& step_;
  const Tile& tile_;
  int rows_, stride_;
  float* queries_;
  int* positions_;
};

Attention::Attention(const Buffer& query, const Buffer& key, const Buffer& value, const KvCache& cache, int layer,
                     float scale, Rotary* rotary, Buffer& output)
    : query_(query),
      key_(key),
      value_(value),
      cache_(cache),
      layer_(layer),
      scale_(scale),
      rotary_(rotary),
      output_(output),
      group_(query.width() / key.width()) {
  const int head_dim = cache.layout.head_dim;
  require(key.width() == cache.kv_heads * head_dim && value.width() == key.width() &&
              query.width() == group_ * key.width() && output.width() == query.width(),
          "attention's widths differ");
  require(head_dim <= kMaxHeadDim && (!rotary || rotary->dimensions() <= head_dim), "the head size is not supported");
  require(layer >= 0 && layer < cache.layers, "the cache has no such layer");
  tile_tokens_ = std::max(1, kTileRows / group_);
}

const Buffer& Attention::run(Step& step) {
  output_.resize(query_.rows());
  if (rotary_) rotary_->prepare(step);
  store_keys_and_values(step);
  plan_tiles(step);
  for (Scratch& scratch : step.per_thread)
    scratch.reserve<float>(TileWork::scratch_floats(cache_.layout, tile_tokens_ * group_));
  const bool has_long_tile = std::any_of(tiles_.begin(), tiles_.end(), [](const Tile& tile) { return tile.spans > 1; });
  if (has_long_tile && step.pool.size() > 1 && std::ssize(tiles_) < kTasksPerThread * step.pool.size()) {
    run_split_tiles(step);
  } else {
    run_whole_tiles(step);
  }
  return output_;
}

uint8_t* Attention::head_memory(int kv_head) const {
  return cache_.memory + size_t(layer_ * cache_.kv_heads + kv_head) * cache_.layout.head_bytes();
}

void Attention::store_keys_and_values(Step& step) const {
  const int head_dim = cache_.layout.head_dim;
  step.for_each_row(key_.rows(), [&](int token) {
    const int position = step.positions[token];
    const size_t block_offset = step.tables[token][position / kBlockTokens] * cache_.block_stride;
    for (int head = 0; head < cache_.kv_heads; head++) {
      float key[kMaxHeadDim];
      std::copy_n(key_.row(token) + head * head_dim, head_dim, key);
      if (rotary_) rotary_->rotate(token, key);
      step.kernels.store_kv(cache_.layout, key, value_.row(token) + head * head_dim, position % kBlockTokens,
                            head_memory(head) + block_offset);
    }
  });
}

// Head by head, so that neighbouring tasks read the same keys and every thread's range has long and short tiles.
void Attention::plan_tiles(const Step& step) {
  tiles_.clear();
  int partials = 0;
  for (int head = 0; head < cache_.kv_heads; head++) {
    int first_token = 0;
    for (const Chunk& chunk : step.batch.chunks) {
      for (int done = 0; done < chunk.tokens; done += tile_tokens_) {
        const int tokens = std::min(tile_tokens_, chunk.tokens - done);
        const int spans = ceil_div(chunk.first_position + done + tokens, kSpanTokens);
        tiles_.push_back({first_token + done, tokens, head, spans, partials});
        partials += spans;
      }
      first_token += chunk.tokens;
    }
  }
}

void Attention::run_whole_tiles(Step& step) const {
  step.pool.for_each(tiles_.size(), [&](int index, int thread) {
    const TileWork work(*this, step, tiles_[index], thread);
    work.gather_queries();
    work.attend(0, work.total);
    for (int span = 1; span < tiles_[index].spans; span++) {
      work.attend(span, work.latest);
      work.merge(span, work.latest, work.total);
    }
    work.write_output(work.total);
  });
}

// The same arithmetic, with each span as a task of its own.
void Attention::run_split_tiles(Step& step) const {
  const int tasks = tiles_.back().first_partial + tiles_.back().spans;
  const size_t stride = size_t(std::min(tile_tokens_, query_.rows())) * group_ * partial_floats(cache_.layout);
  float* partials = step.shared.reserve<float>(tasks * stride);
  step.pool.for_each(tasks, [&](int task, int thread) {
    const Tile& tile = *std::partition_point(tiles_.begin(), tiles_.end(),
                                             [&](const Tile& t) { return t.first_partial + t.spans <= task; });
    const TileWork work(*this, step, tile, thread);
    work.gather_queries();
    work.attend(task - tile.first_partial, partials + task * stride);
  });
  step.pool.for_each(tiles_.size(), [&](int index, int thread) {
    const TileWork work(*this, step, tiles_[index], thread);
    float* total = partials + tiles_[index].first_partial * stride;
    for (int span = 1; span < tiles_[index].spans; span++) work.merge(span, total + span * stride, total);
    work.write_output(total);
  });
}

}  // namespace tokenmill
