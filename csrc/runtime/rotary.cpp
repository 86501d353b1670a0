#include "runtime/rotary.h"

#include <cmath>

namespace tokenmill {

Rotary::Rotary(std::span<const float> frequencies, bool adjacent_pairs, float magnitude, std::vector<int> axes)
    : frequencies_(frequencies.begin(), frequencies.end()),
      adjacent_pairs_(adjacent_pairs),
      magnitude_(magnitude),
      axes_(std::move(axes)) {
  require(axes_.empty() || axes_.size() == frequencies.size(), "the axes do not match the frequencies");
  for (int axis : axes_) require(axis >= 0 && axis < kAxes, "no such axis");
}

void Rotary::prepare(Step& step) {
  if (prepared_step_ == step.number) return;
  prepared_step_ = step.number;
  const int pairs = frequencies_.size();
  table_.resize(step.positions.size() * 2 * pairs);
  const std::span<const int32_t> coordinates = step.batch.images.coordinates;
  const bool has_axes = !axes_.empty() && !coordinates.empty();
  step.for_each_row(step.positions.size(), [&](int token) {
    for (int i = 0; i < pairs; i++) {
      const int position = has_axes ? coordinates[kAxes * token + axes_[i]] : step.positions[token];
      const float angle = position * frequencies_[i];  // rounded to float, as in training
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
