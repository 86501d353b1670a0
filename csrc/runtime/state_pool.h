// The pool of blocks that holds the recurrent states of all sequences, and their snapshots.
#pragma once

#include "runtime/op.h"

namespace tokenmill {

constexpr int kJournalTokens = 8;  // This is JOURNAL_TOKENS in tokenmill/ops/cache.py.

// A chunk, with the state that it continues.
struct StatefulChunk {
  int first_row, first, end;  // The last two are positions.
  StateSlot slot;
  const int32_t* snapshots;  // This is its part of the block table.
};

class StatePool {
 public:
  StatePool(int group, uint8_t* memory, int blocks, size_t block_stride)
      : group_(group), memory_(memory), blocks_(blocks), block_stride_(block_stride) {}

  void require_room(size_t end_float) const {
    require(end_float * sizeof(float) <= block_stride_, "the pool's blocks are too small");
  }
  float* block(int index) const { return reinterpret_cast<float*>(memory_ + index * block_stride_); }

  // Gives the block that is to get the chunk's state after so many tokens, or null.
  float* snapshot_after(const StatefulChunk& chunk, int tokens) const {
    if (tokens % kBlockTokens || tokens <= chunk.slot.settled || tokens > chunk.slot.to_settle) return nullptr;
    const int32_t index = chunk.snapshots[tokens / kBlockTokens - 1];
    return index == kNoBlock ? nullptr : block(index);
  }

  // Checks every index once in a step, so that the ops need not.
  const std::vector<StatefulChunk>& chunks(const Step& step) {
    if (checked_step_ == step.number) return chunks_;
    const Batch& batch = step.batch;
    require(batch.states.size() == batch.chunks.size(), "a recurrent layer needs a state for every chunk");
    require(batch.block_table.has_row(group_), "the block table lacks a group");
    chunks_.clear();
    for (int i = 0, row = 0; i < std::ssize(batch.chunks); row += batch.chunks[i++].tokens)
      chunks_.push_back(checked(batch.chunks[i], batch.states[i], batch.block_table.row(group_), row));
    checked_step_ = step.number;
    return chunks_;
  }

 private:
  StatefulChunk checked(const Chunk& chunk, StateSlot slot, std::span<const int32_t> table, int first_row) const {
    const int first = chunk.first_position, end = first + chunk.tokens;
    require(slot.block >= 0 && slot.block < blocks_, "a block is outside the cache");
    require(slot.settled >= 0 && slot.settled <= std::min(first, slot.to_settle) && slot.to_settle <= end &&
                first - slot.settled <= kJournalTokens && end - slot.to_settle <= kJournalTokens,
            "a state's journal does not reach its chunk");
    require(chunk.table_start >= 0 && ceil_div(end, kBlockTokens) <= std::ssize(table) - chunk.table_start,
            "a chunk is outside its block table");
    const int32_t* snapshots = &table[chunk.table_start];
    for (int entry = slot.settled / kBlockTokens; entry < slot.to_settle / kBlockTokens; entry++)
      require(snapshots[entry] >= kNoBlock && snapshots[entry] < blocks_, "a block is outside the cache");
    return {first_row, first, end, slot, snapshots};
  }

  int group_;
  uint8_t* memory_;
  int blocks_;
  size_t block_stride_;
  std::vector<StatefulChunk> chunks_;
  uint64_t checked_step_ = 0;
};

}  // namespace tokenmill
