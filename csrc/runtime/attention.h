// Causal attention: rotates queries and keys, stores this step's keys and values, then reads only the cache.
#pragma once

#include "runtime/op.h"

namespace tokenmill {

// A pool of blocks, each [layer][KV head][KvLayout]. One block is one piece of memory, so the pool is touched from the
// front and a swap is one copy.
struct KvCache {
  KvLayout layout;
  int layers, kv_heads;
  uint8_t* memory;
  int blocks;
  size_t block_stride;
};

// The angles of rotary positions, worked out once per step for all layers.
class Rotary {
 public:
  Rotary(std::span<const float> frequencies, bool adjacent_pairs)
      : frequencies_(frequencies.begin(), frequencies.end()), adjacent_pairs_(adjacent_pairs) {}

  int dimensions() const { return 2 * frequencies_.size(); }
  void prepare(Step& step);
  void rotate(int token, float* head) const;

 private:
  std::vector<float> frequencies_;
  bool adjacent_pairs_;
  std::vector<float> table_;  // [token][cosines, sines]
  uint64_t prepared_step_ = 0;
};

class Attention : public Op {
 public:
  Attention(const Buffer& query, const Buffer& key, const Buffer& value, const KvCache& cache, int layer, float scale,
            Rotary* rotary, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  // Some consecutive tokens of one sequence, with all query heads of one KV head.
  struct Tile {
    int first_token, tokens, kv_head, spans;
    int first_partial;  // where tiles are split by span: this one's first task
  };
  class TileWork;

  uint8_t* head_memory(int kv_head) const;
  void store_keys_and_values(Step& step) const;
  void plan_tiles(const Step& step);
  void run_whole_tiles(Step& step) const;
  void run_split_tiles(Step& step) const;

  const Buffer &query_, &key_, &value_;
  const KvCache& cache_;
  int layer_;
  float scale_;
  Rotary* rotary_;
  Buffer& output_;
  int group_, tile_tokens_;
  std::vector<Tile> tiles_;
};

}  // namespace tokenmill
