// How one KV head of one layer lies in a cache block of 16 tokens: first its keys, then its values.
//
// F32 and F16 are multiplied as floats.
//   keys    [dimension][token]   so that a vector of scores needs no horizontal sum
//   values  [token][dimension]
//
// Q16 and Q8 are multiplied as integers, two products to a lane. So they lie in squares of 16 tokens by 16 dimensions,
// with neighbours paired along the axis that is summed over.
//   keys    [square][pair of dimensions][token][2]
//   values  [square][pair of tokens][dimension][2]
//   scales  [keys, values][group][token]
// Q16 has one group, with an F32 scale. Q8 has an F16 scale for every 32 dimensions.
#pragma once

#include "weights/format.h"

namespace tokenmill {

constexpr int kBlockTokens = 16;
constexpr int kSquareElements = kBlockTokens * kBlockTokens;

enum class KvType { kF32, kF16, kQ16, kQ8 };

struct KvLayout {
  KvType type;
  int head_dim;

  constexpr bool is_integer() const { return type == KvType::kQ16 || type == KvType::kQ8; }
  constexpr int padded_dim() const { return round_up(head_dim, kBlockTokens); }
  constexpr int element_bytes() const { return type == KvType::kF32 ? 4 : type == KvType::kQ8 ? 1 : 2; }
  constexpr int values_offset() const { return kBlockTokens * padded_dim() * element_bytes(); }

  constexpr int group_dim() const { return type == KvType::kQ8 ? 32 : padded_dim(); }
  constexpr int groups() const { return is_integer() ? ceil_div(head_dim, group_dim()) : 0; }
  constexpr int scale_bytes() const { return type == KvType::kQ8 ? 2 : 4; }
  constexpr int key_scale_offset(int group, int slot) const {
    return 2 * values_offset() + (group * kBlockTokens + slot) * scale_bytes();
  }
  constexpr int value_scale_offset(int group, int slot) const { return key_scale_offset(groups() + group, slot); }
  constexpr int head_bytes() const { return value_scale_offset(groups(), 0); }
};

// A score is one 32-bit sum. It cannot overflow, because it is at most the product of the lengths of the query's and
// the key's codes, and neither is longer than the square root of 2^31. This leaves room for rounding.
constexpr float kMaxCodeLength = 46300;
// A weighted value is one 32-bit sum too. Its bits are shared so that values and weights are both as exact as F16.
constexpr int max_value_code(KvType type) { return type == KvType::kQ8 ? INT8_MAX : 8191; }

}  // namespace tokenmill
