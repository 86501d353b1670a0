// A causal convolution of each column by itself. Its state is a ring of the latest inputs.
#pragma once

#include "runtime/state_pool.h"

namespace tokenmill {

class Convolution : public Op {
 public:
  // The kernel is [column][tap]. The op's state begins `offset` floats into each block.
  Convolution(const Buffer& input, std::span<const float> kernel, std::span<const float> bias, Activation activation,
              StatePool& states, size_t offset, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  float* ring_row(float* block, int position) const;
  const float* input_at(const StatefulChunk& chunk, int position) const;
  void convolve(const Kernels& kernels, const StatefulChunk& chunk, int position) const;
  void remember(const StatefulChunk& chunk) const;

  const Buffer& input_;
  int taps_, ring_rows_;
  PaddedVector kernel_, bias_, zeros_;  // The kernel is [tap][padded column] here.
  Activation activation_;
  StatePool& states_;
  size_t offset_;
  Buffer& output_;
};

}  // namespace tokenmill
