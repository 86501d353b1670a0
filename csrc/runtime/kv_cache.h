// The pool of blocks that holds one group of layers' keys and values, for all sequences.
#pragma once

#include "kernels/kernels.h"

namespace tokenmill {

// Each block is [layer][KV head][KvLayout]. One block is one piece of memory, so the pool is touched from the front and
// a swap is one copy.
struct KvCache {
  KvLayout layout;
  int group;  // This is its row of a batch's block table.
  int layers, kv_heads;
  int window;  // Its layers see only this many tokens, or all if it is 0.
  uint8_t* memory;
  int blocks;
  size_t block_stride;

  CachedHead head(int layer, int kv_head, const int32_t* table) const {
    return {layout, memory + size_t(layer * kv_heads + kv_head) * layout.head_bytes(), block_stride, table};
  }
};

}  // namespace tokenmill
