// The angles of rotary positions, worked out once per step for all layers.
#pragma once

#include "runtime/op.h"

namespace tokenmill {

class Rotary {
 public:
  // `axes` is as in tokenmill/ops/graph.py.
  Rotary(std::span<const float> frequencies, bool adjacent_pairs, float magnitude, std::vector<int> axes);

  int dimensions() const { return 2 * frequencies_.size(); }
  void prepare(Step& step);
  void rotate(int token, float* head) const;

 private:
  std::vector<float> frequencies_;
  bool adjacent_pairs_;
  float magnitude_;
  std::vector<int> axes_;
  std::vector<float> table_;  // [token][cosines, sines]
  uint64_t prepared_step_ = 0;
};

}  // namespace tokenmill
