#include "runtime/attention.h"

namespace tokenmill {
namespace {

void require_blocks(const Step& step) {
  require(step.table_starts.size() == step.positions.size(), "this op needs a program with a cache");
}

}  // namespace

StoreKeys::StoreKeys(const Buffer& key, const Buffer& value, const KvCache& cache, int layer, Rotary* rotary)
    : key_(key), value_(value), cache_(cache), layer_(layer), rotary_(rotary) {
  const int head_dim = cache.layout.head_dim;
  require(key.width() == cache.kv_heads * head_dim && value.width() == key.width(), "attention's widths differ");
  require(head_dim <= kMaxHeadDim && (!rotary || rotary->dimensions() <= head_dim), "the head size is not supported");
  require(layer >= 0 && layer < cache.layers, "the cache has no such layer");
}

const Buffer& StoreKeys::run(Step& step) {
  require_blocks(step);
  require_row_per_token(key_, step);
  require_row_per_token(value_, step);
  if (rotary_) rotary_->prepare(step);
  const std::span<const int32_t> table = step.batch.block_table.row(cache_.group);
  step.for_each_row(key_.rows(), [&](int token) {
    for (int head = 0; head < cache_.kv_heads; head++)
      store_head(step, key_, value_, rotary_, token, head, cache_.head(layer_, head, &table[step.table_starts[token]]));
  });
  return key_;
}

CachedAttention::CachedAttention(const Buffer& query, const KvCache& cache, int layer, bool cross,
                                 const Scoring& scoring, Buffer& output)
    : heads_(query, cache.layout, cache.kv_heads, !cross, scoring, output),
      cache_(cache),
      layer_(layer),
      cross_(cross) {
  require(layer >= 0 && layer < cache.layers, "the cache has no such layer");
  require(!cross || scoring.window == 0, "cross-attention has no window");
  require(cache.window == 0 || (scoring.window > 0 && scoring.window <= cache.window),
          "the cache's window is too short");
}

const Buffer& CachedAttention::run(Step& step) {
  require_blocks(step);
  require(!cross_ || step.batch.sources.size() == step.batch.chunks.size(),
          "cross-attention needs a source for every chunk");
  heads_.prepare(step);
  plan_tiles(step);
  const int tiles = tiles_.size();
  const bool has_few_tiles = tiles == cache_.kv_heads || tiles < kTasksPerThread * step.pool.size();
  if (spans_before_.back() > tiles && has_few_tiles) {
    run_split_tiles(step);
  } else {
    step.pool.for_each(tiles,
                       [&](int index, int thread) { heads_.attend(step, tiles_[index], tile_after(index), thread); });
  }
  return heads_.output();
}

// Head by head, so that neighbouring tasks read the same keys and every thread's range has long and short tiles.
void CachedAttention::plan_tiles(const Step& step) {
  const Batch& batch = step.batch;
  tiles_.clear();
  spans_before_.assign(1, 0);
  for (int head = 0; head < cache_.kv_heads; head++) {
    int first_token = 0;
    for (size_t i = 0; i < batch.chunks.size(); i++) {
      const Chunk& chunk = batch.chunks[i];
      const Source source = cross_ ? batch.sources[i] : Source{chunk.first_position + chunk.tokens, chunk.table_start};
      const CachedHead keys = cache_.head(layer_, head, &batch.block_table.row(cache_.group)[source.table_start]);
      for (int done = 0; done < chunk.tokens; done += heads_.tile_tokens()) {
        tiles_.push_back(
            {first_token + done, std::min(heads_.tile_tokens(), chunk.tokens - done), head, source.tokens, keys});
        const KeyRange seen = heads_.seen_by(step, tiles_.back());
        spans_before_.push_back(spans_before_.back() + seen.end_span() - seen.first_span());
      }
      first_token += chunk.tokens;
    }
  }
}

// Each span of each head is a task of its own. The heads of a span come one after the other, because they lie side by
// side in memory.
void CachedAttention::run_split_tiles(Step& step) const {
  const int tasks = spans_before_.back();
  const size_t stride = heads_.partials_size(std::min(heads_.tile_tokens(), heads_.output().rows()));
  float* partials = step.shared.reserve<float>(tasks * stride);
  const int heads = cache_.kv_heads, per_head = tiles_.size() / heads, spans = spans_before_[per_head];
  struct Task {
    int tile, span, slot;
  };
  const auto task_at = [&](int number) {
    const int head = number % heads, own = number / heads;
    const int index = std::upper_bound(spans_before_.begin(), spans_before_.end(), own) - spans_before_.begin() - 1;
    return Task{head * per_head + index, heads_.seen_by(step, tiles_[index]).first_span() + own - spans_before_[index],
                head * spans + own};
  };
  step.pool.for_each(tasks, [&](int number, int thread) {
    const Task task = task_at(number), next = task_at(std::min(number + 1, tasks - 1));
    heads_.attend_span(step, tiles_[task.tile], task.span, heads_.keys_of(step, tiles_[next.tile], next.span), thread,
                       partials + task.slot * stride);
  });
  step.pool.for_each(tiles_.size(), [&](int index, int) {
    heads_.merge_spans(step, tiles_[index], partials + spans_before_[index] * stride, stride);
  });
}

}  // namespace tokenmill
