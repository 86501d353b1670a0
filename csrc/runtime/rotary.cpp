#include "runtime/rotary.h"

#include <cmath>

namespace tokenmill {

void Rotary::prepare(Step& step) {
  if (prepared_step_ == step.number) return;
  prepared_step_ = step.number;
  const int pairs = frequencies_.size();
  table_.resize(step.positions.size() * 2 * pairs);
  step.for_each_row(step.positions.size(), [&](int token) {
    for (int i = 0; i < pairs; i++) {
      const float angle = step.positions[token] * frequencies_[i];  // rounded to float, as in training
      table_[2 * token * pairs + i] = std::cos(angle) * magnitude_;
      table_[(2 * token + 1) * pairs + i] = std::sin(angle) * magnitude_;
    }
  });
}

void Rotary::rotate(int token, float* __restrict head) const {
  const int pairs = frequencies_.size();
  const float *cosines = &table_[2 * token * pairs], *sines = cosines + pairs;
  const auto turn = [&](int i, float& first, float& second) {
    const float x = first, y = second;
    first = x * cosines[i] - y * sines[i];
    second = y * cosines[i] + x * sines[i];
  };
  if (adjacent_pairs_) {
    for (int i = 0; i < pairs; i++) turn(i, head[2 * i], head[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; i++) turn(i, head[i], head[pairs + i]);
  }
}

}  // namespace tokenmill
