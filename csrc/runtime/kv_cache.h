// The pool of blocks that holds the keys and values of all sequences.
#pragma once

#include "kernels/kernels.h"

namespace tokenmill {

// Each block is [layer][KV head][KvLayout]. One block is one piece of memory, so the pool is touched from the front and
// a swap is one copy.
struct KvCache {
  KvLayout layout;
  int layers, kv_heads;
  uint8_t* memory;
  int blocks;
  size_t block_stride;

  CachedHead head(int layer, int kv_head, const int32_t* table) const {
    return {layout, memory + size_t(layer * kv_heads + kv_head) * layout.head_bytes(), block_stride, table};
  }
};

}  // namespace tokenmill
