// What all kinds of attention share: the rules for scores, and the work on one tile of queries.
#pragma once

#include "runtime/op.h"
#include "runtime/rotary.h"

namespace tokenmill {

constexpr int kTasksPerThread = 4;  // with fewer tasks than this, threads would wait for each other

// As Scoring in tokenmill/ops/graph.py. What is not used is null, 0 or empty.
struct Scoring {
  float scale;
  Rotary* rotary;
  float soft_cap;
  int window;
  bool looks_ahead;
  std::vector<float> slopes;         // [head]
  std::vector<float> distance_bias;  // [head][2n + 1]
  std::vector<float> sinks;          // [head]
  float growth_rate;
  int growth_period;
};

// Some consecutive tokens of one sequence, with all query heads of one KV head.
struct Tile {
  int first_token, tokens, kv_head;
  int keys;  // how many the sequence has
  CachedHead head;
};

// Writes one head of a token's key and value at its position, the key rotated if there is a rotary.
void store_head(const Step& step, const Buffer& key, const Buffer& value, const Rotary* rotary, int token, int kv_head,
                const CachedHead& head);

class AttentionHeads {
 public:
  AttentionHeads(const Buffer& query, KvLayout layout, int kv_heads, bool causal, const Scoring& scoring,
                 Buffer& output);

  // Sizes the output. Each thread's scratch gets `extra_bytes` after what the tiles need, for extra_scratch().
  void prepare(Step& step, size_t extra_bytes = 0) const;
  uint8_t* extra_scratch(const Step& step, int thread) const;

  const Buffer& query() const { return query_; }
  const Buffer& output() const { return output_; }
  const Rotary* rotary() const { return rotary_; }
  int tile_tokens() const { return tile_tokens_; }
  size_t partials_size(int tokens) const { return size_t(tokens) * group_ * partial_floats(layout_); }
  KeyRange seen_by(const Step& step, const Tile& tile) const;

  // Writes the tile's output. `next` is the tile that this thread will most likely take afterwards.
  void attend(const Step& step, const Tile& tile, const Tile& next, int thread) const;

  // The same arithmetic in parts: one span's partial results, and the output from those of all that the tile sees.
  void attend_span(const Step& step, const Tile& tile, int span, const UpcomingKeys& upcoming, int thread,
                   float* partials) const;
  UpcomingKeys keys_of(const Step& step, const Tile& tile, int span) const;
  void merge_spans(const Step& step, const Tile& tile, float* partials, size_t span_stride) const;

 private:
  // One thread's room for one tile.
  struct Room {
    QueryRow* rows;
    float *total, *latest, *queries;
    int16_t* codes;
  };

  size_t room_bytes() const;
  Room room(const Step& step, int thread) const;
  float scale_at(int position) const;
  KeyRange seen_from(const Step& step, int token, int keys) const;
  UpcomingKeys keys_after(const Step& step, const Tile& tile, const Tile& next, int span) const;
  QueryTile gather_queries(const Step& step, const Tile& tile, const Room& room) const;
  void merge(const Step& step, const Tile& tile, int span, const float* partials, float* total) const;
  void write_output(const Tile& tile, const float* total) const;

  const Buffer& query_;
  Buffer& output_;
  KvLayout layout_;
  int group_, tile_tokens_;
  bool causal_, looks_ahead_;
  float scale_, soft_cap_, growth_rate_;
  int growth_period_;
  Rotary* rotary_;
  int window_, bias_reach_ = 0;
  std::vector<float> slopes_, sinks_;
  std::vector<std::vector<float>> distance_bias_;  // per head, padded; or empty
};

}  // namespace tokenmill
