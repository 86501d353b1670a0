// The recurrence of a delta net or of Mamba-2, as Recurrence in tokenmill/ops/graph.py describes it.
//
// It steps token by token, in a prompt too. That is a few percent of a layer's arithmetic, and it makes the result
// independent of chunks, batches and snapshots. A head's state is [tile][key dimension][kStateColumns], and then its
// journal of drafted tokens.
#pragma once

#include "runtime/state_pool.h"

namespace tokenmill {

class Recurrence : public Op {
 public:
  // The inputs are query, key, value, time step and, for the delta rule, update rate. `skip` may be empty.
  Recurrence(const std::vector<const Buffer*>& inputs, int key_dim, std::vector<int> key_heads,
             std::span<const float> decay, std::span<const float> step_bias, std::span<const float> skip,
             StatePool& states, size_t offset, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  // What one token does to one head's state, whichever the tile.
  struct Rates {
    float factor;  // It multiplies the state.
    float rate;    // It multiplies the update.
  };
  // One head of one chunk is one task.
  struct Head {
    const StatefulChunk& chunk;
    int index;
    size_t offset;  // Its state begins this many floats into a block.
    Rates* rates;   // There is one for each token of the chunk.
    float* spare_tile;
  };

  int tile_floats() const { return key_dim_ * kStateColumns; }
  int row_at(const Head& head, int position) const { return head.chunk.first_row + position - head.chunk.first; }
  const float* key_at(const Buffer& keys, const Head& head, int position) const;
  float* journal_entry(const Head& head, int position) const;
  Rates rates_at(const Head& head, int position) const;
  void run_head(const Kernels& kernels, const Head& head) const;
  void run_tile(const Kernels& kernels, const Head& head, int first_column) const;
  void take_token(const Kernels& kernels, const Head& head, int first_column, int position, const float* tile,
                  float* changed) const;

  const Buffer &query_, &key_, &value_, &time_step_;
  const Buffer* update_rate_;
  std::vector<int> key_heads_;
  int key_dim_, value_dim_, padded_dim_, entry_floats_, head_floats_;
  std::vector<float> decay_, step_bias_, skip_;
  StatePool& states_;
  size_t offset_;
  Buffer& output_;
};

}  // namespace tokenmill
