// The ops on the KV cache. Causal attention is a StoreKeys and then a CachedAttention, which reads only the cache; for
// cross-attention the first is in the encoder and the second in the decoder.
#pragma once

#include "runtime/attention_heads.h"
#include "runtime/kv_cache.h"

namespace tokenmill {

class StoreKeys : public Op {
 public:
  StoreKeys(const Buffer& key, const Buffer& value, const KvCache& cache, int layer, Rotary* rotary);
  const Buffer& run(Step& step) override;

 private:
  const Buffer &key_, &value_;
  const KvCache& cache_;
  int layer_;
  Rotary* rotary_;
};

class CachedAttention : public Op {
 public:
  // With `cross`, a sequence sees all of its source rather than its own past.
  CachedAttention(const Buffer& query, const KvCache& cache, int layer, bool cross, const Scoring& scoring,
                  Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  void plan_tiles(const Step& step);
  void run_split_tiles(Step& step) const;
  const Tile& tile_after(size_t index) const { return tiles_[std::min(index + 1, tiles_.size() - 1)]; }

  AttentionHeads heads_;
  const KvCache& cache_;
  int layer_;
  bool cross_;
  std::vector<Tile> tiles_;
  std::vector<int> spans_before_;  // per tile, and the total
};

class CausalAttention : public Op {
 public:
  CausalAttention(const Buffer& query, const Buffer& key, const Buffer& value, const KvCache& cache, int layer,
                  const Scoring& scoring, Buffer& output)
      : store_(key, value, cache, layer, scoring.rotary), attend_(query, cache, layer, false, scoring, output) {}

  const Buffer& run(Step& step) override {
    store_.run(step);
    return attend_.run(step);
  }

 private:
  StoreKeys store_;
  CachedAttention attend_;
};

}  // namespace tokenmill
