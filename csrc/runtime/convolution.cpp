#include "runtime/convolution.h"

namespace tokenmill {
namespace {

constexpr int kMaxTaps = 16;

std::vector<float> by_tap(std::span<const float> kernel, const Buffer& input) {
  const size_t taps = kernel.size() / input.width();
  std::vector<float> rows(taps * input.stride());
  for (size_t i = 0; i < taps * input.width(); i++) rows[i % taps * input.stride() + i / taps] = kernel[i];
  return rows;
}

}  // namespace

Convolution::Convolution(const Buffer& input, std::span<const float> kernel, std::span<const float> bias,
                         Activation activation, StatePool& states, size_t offset, Buffer& output)
    : input_(input),
      taps_(kernel.size() / input.width()),
      ring_rows_(taps_ - 1 + kJournalTokens),
      kernel_(by_tap(kernel, input)),
      bias_(bias),
      zeros_(std::vector<float>(input.width())),
      activation_(activation),
      states_(states),
      offset_(offset),
      output_(output) {
  require(taps_ > 0 && taps_ <= kMaxTaps && std::ssize(kernel) == taps_ * input.width() &&
              output.width() == input.width() && (bias.empty() || std::ssize(bias) == input.width()),
          "a convolution's widths differ");
  states.require_room(offset + size_t(ring_rows_) * input.stride());
}

const Buffer& Convolution::run(Step& step) {
  require_row_per_token(input_, step);
  const std::vector<StatefulChunk>& chunks = states_.chunks(step);
  output_.resize(input_.rows());
  step.for_each_row(input_.rows(), [&](int row) {
    const StatefulChunk& chunk = std::ranges::upper_bound(chunks, row, {}, &StatefulChunk::first_row)[-1];
    convolve(step.kernels, chunk, step.positions[row]);
  });
  step.for_each_row(chunks.size(), [&](int index) { remember(chunks[index]); });
  return output_;
}

float* Convolution::ring_row(float* block, int position) const {
  return block + offset_ + size_t(position % ring_rows_) * input_.stride();
}

const float* Convolution::input_at(const StatefulChunk& chunk, int position) const {
  if (position >= chunk.first) return input_.row(chunk.first_row + position - chunk.first);
  return position < 0 ? zeros_.data() : ring_row(states_.block(chunk.slot.block), position);
}

void Convolution::convolve(const Kernels& kernels, const StatefulChunk& chunk, int position) const {
  const float* inputs[kMaxTaps];
  for (int tap = 0; tap < taps_; tap++) inputs[tap] = input_at(chunk, position + 1 - taps_ + tap);
  float* out = output_.row(chunk.first_row + position - chunk.first);
  kernels.convolve(inputs, kernel_.data(), taps_, input_.stride(), out);
  kernels.finish_strip({activation_}, {out, bias_.data(), nullptr, nullptr, 1, output_.width(), nullptr, out, 0});
}

// The snapshots come first, because they may need inputs of the ring that this chunk's will replace.
void Convolution::remember(const StatefulChunk& chunk) const {
  const auto keep = [&](float* block, int first, int end) {
    for (int position = first; position < end; position++)
      std::copy_n(input_at(chunk, position), input_.stride(), ring_row(block, position));
  };
  for (int tokens = round_up(chunk.slot.settled, kBlockTokens); tokens <= chunk.end; tokens += kBlockTokens)
    if (float* snapshot = states_.snapshot_after(chunk, tokens)) keep(snapshot, tokens + 1 - taps_, tokens);
  keep(states_.block(chunk.slot.block), std::max(chunk.first, chunk.end - ring_rows_), chunk.end);
}

}  // namespace tokenmill
