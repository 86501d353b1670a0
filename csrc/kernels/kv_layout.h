// How one KV head of one layer lies in a cache block of 16 tokens.
//
//   keys    [dimension][token]   so that a vector of scores needs no horizontal sum
//   values  [token][dimension]
//   Q8 only: F16 key scales [group][token], then value scales [token][group], for groups of 32 dimensions
#pragma once

#include "weights/format.h"

namespace tokenmill {

constexpr int kBlockTokens = 16;
constexpr int kKvGroup = 32;

enum class KvType { kF32, kF16, kQ8 };

struct KvLayout {
  KvType type;
  int head_dim;

  constexpr int padded_dim() const { return round_up(head_dim, 16); }
  constexpr int groups() const { return ceil_div(head_dim, kKvGroup); }
  constexpr int element_bytes() const { return type == KvType::kF32 ? 4 : type == KvType::kF16 ? 2 : 1; }
  constexpr int values_offset() const { return kBlockTokens * padded_dim() * element_bytes(); }
  constexpr int scale_bytes() const { return type == KvType::kQ8 ? kBlockTokens * groups() * 2 : 0; }
  constexpr int key_scales_offset() const { return 2 * values_offset(); }
  constexpr int value_scales_offset() const { return key_scales_offset() + scale_bytes(); }
  constexpr int head_bytes() const { return value_scales_offset() + scale_bytes(); }
};

}  // namespace tokenmill
