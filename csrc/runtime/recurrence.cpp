#include "runtime/recurrence.h"

#include <cmath>

namespace tokenmill {
namespace {

// A head that forgets quickly would otherwise fill its state with subnormal numbers, which are many times slower.
constexpr float kLeastExponent = -60;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

Recurrence::Recurrence(const std::vector<const Buffer*>& inputs, int key_dim, std::vector<int> key_heads,
                       std::span<const float> decay, std::span<const float> step_bias, std::span<const float> skip,
                       StatePool& states, size_t offset, Buffer& output)
    : query_(*inputs.at(0)),
      key_(*inputs.at(1)),
      value_(*inputs.at(2)),
      time_step_(*inputs.at(3)),
      update_rate_(inputs.size() > 4 ? inputs[4] : nullptr),
      key_heads_(std::move(key_heads)),
      key_dim_(key_dim),
      value_dim_(value_.width() / std::max<int>(1, key_heads_.size())),
      padded_dim_(round_up(value_dim_, kStateColumns)),
      entry_floats_(padded_dim_ + round_up(key_dim + 1, kStateColumns)),
      head_floats_(key_dim * padded_dim_ + kJournalTokens * entry_floats_),
      decay_(decay.begin(), decay.end()),
      step_bias_(step_bias.begin(), step_bias.end()),
      skip_(skip.begin(), skip.end()),
      states_(states),
      offset_(offset),
      output_(output) {
  const int heads = key_heads_.size();
  require(key_dim > 0 && heads * value_dim_ == value_.width() && output.width() == value_.width() &&
              query_.width() == key_.width() && time_step_.width() == heads &&
              (!update_rate_ || update_rate_->width() == heads) && std::ssize(decay) == heads &&
              std::ssize(step_bias) == heads && (skip.empty() || std::ssize(skip) == heads),
          "a recurrence's widths differ");
  for (int head : key_heads_) require(head >= 0 && head < key_.width() / key_dim, "there is no such key head");
  states.require_room(offset + size_t(heads) * head_floats_);
}

const Buffer& Recurrence::run(Step& step) {
  for (const Buffer* input : {&query_, &key_, &value_, &time_step_, update_rate_})
    if (input) require_row_per_token(*input, step);
  const std::vector<StatefulChunk>& chunks = states_.chunks(step);
  output_.resize(value_.rows());
  for (Scratch& scratch : step.per_thread) scratch.reserve<float>(tile_floats() + 2 * value_.rows());
  const int heads = key_heads_.size();
  step.pool.for_each(chunks.size() * heads, [&](int task, int thread) {
    float* spare_tile = step.per_thread[thread].data<float>();
    Rates* rates = reinterpret_cast<Rates*>(spare_tile + tile_floats());
    const int head = task % heads;
    run_head(step.kernels, {chunks[task / heads], head, offset_ + size_t(head) * head_floats_, rates, spare_tile});
  });
  return output_;
}

const float* Recurrence::key_at(const Buffer& keys, const Head& head, int position) const {
  return keys.row(row_at(head, position)) + key_heads_[head.index] * key_dim_;
}

// An entry has the update for all tiles, then the key, and then the factor.
float* Recurrence::journal_entry(const Head& head, int position) const {
  float* journal = states_.block(head.chunk.slot.block) + head.offset + key_dim_ * padded_dim_;
  return journal + position % kJournalTokens * entry_floats_;
}

Recurrence::Rates Recurrence::rates_at(const Head& head, int position) const {
  const int row = row_at(head, position);
  const float time = softplus(time_step_.row(row)[head.index] + step_bias_[head.index]);
  const float exponent = time * decay_[head.index];
  const float rate = update_rate_ ? 1 / (1 + std::exp(-update_rate_->row(row)[head.index])) : time;
  return {exponent < kLeastExponent ? 0 : std::exp(exponent), rate};
}

void Recurrence::run_head(const Kernels& kernels, const Head& head) const {
  const StatefulChunk& chunk = head.chunk;
  for (int position = chunk.first; position < chunk.end; position++)
    head.rates[position - chunk.first] = rates_at(head, position);
  for (int column = 0; column < padded_dim_; column += kStateColumns) run_tile(kernels, head, column);
  // These parts of the journal are written last, because every tile has had to read the old ones.
  for (int position = std::max(chunk.first, chunk.slot.to_settle); position < chunk.end; position++) {
    float* factor = std::copy_n(key_at(key_, head, position), key_dim_, journal_entry(head, position) + padded_dim_);
    *factor = head.rates[position - chunk.first].factor;
  }
}

// Settled tokens change the stored tile in place. Drafted ones go on in a spare tile, which is thrown away.
void Recurrence::run_tile(const Kernels& kernels, const Head& head, int first_column) const {
  const StatefulChunk& chunk = head.chunk;
  const size_t offset = head.offset + size_t(first_column) * key_dim_;
  float* const stored = states_.block(chunk.slot.block) + offset;
  if (chunk.slot.settled == 0) std::fill_n(stored, tile_floats(), 0.0f);
  const float* tile = stored;
  for (int position = chunk.slot.settled; position < chunk.end; position++) {
    float* changed = position < chunk.slot.to_settle ? stored : head.spare_tile;
    if (position >= chunk.first) {
      take_token(kernels, head, first_column, position, tile, changed);
    } else {  // An earlier step has drafted this token, and it was accepted.
      const float *entry = journal_entry(head, position), *key = entry + padded_dim_;
      alignas(64) float unused[kStateColumns];
      kernels.update_state(tile, {key_dim_, key[key_dim_], key, entry + first_column}, key, changed, unused);
    }
    tile = changed;
    if (float* snapshot = states_.snapshot_after(chunk, position + 1))
      std::copy_n(tile, tile_floats(), snapshot + offset);
  }
}

void Recurrence::take_token(const Kernels& kernels, const Head& head, int first_column, int position, const float* tile,
                            float* changed) const {
  const auto [factor, rate] = head.rates[position - head.chunk.first];
  const int row = row_at(head, position), column = head.index * value_dim_ + first_column;
  const int columns = std::min(kStateColumns, value_dim_ - first_column);
  const float *key = key_at(key_, head, position), *value = value_.row(row) + column;
  alignas(64) float recalled[kStateColumns] = {}, update[kStateColumns] = {}, result[kStateColumns];
  if (update_rate_) kernels.recall_state(tile, key_dim_, key, recalled);
  for (int i = 0; i < columns; i++) update[i] = rate * (value[i] - factor * recalled[i]);
  kernels.update_state(tile, {key_dim_, factor, key, update}, key_at(query_, head, position), changed, result);
  if (position >= head.chunk.slot.to_settle)
    std::copy_n(update, kStateColumns, journal_entry(head, position) + first_column);
  const float skip = skip_.empty() ? 0 : skip_[head.index];
  float* out = output_.row(row) + column;
  for (int i = 0; i < columns; i++) out[i] = result[i] + skip * value[i];
}

}  // namespace tokenmill
