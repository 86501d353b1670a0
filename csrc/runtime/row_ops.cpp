#include "runtime/row_ops.h"

namespace tokenmill {

Embed::Embed(const Matrix& table, Index index, int offset, float scale, const Buffer* residual, Buffer& output)
    : table_(table), index_(index), offset_(offset), scale_(scale), residual_(residual), output_(output) {
  require(output.width() == table.columns() && (!residual || residual->width() == output.width()),
          "an embedding's widths differ");
  require(offset >= 0 && offset < table.rows(), "the offset is outside its embedding table");
}

int Embed::index_of(const Step& step, int token) const {
  if (index_ == Index::kToken) return step.batch.token_ids[token];
  if (index_ == Index::kPosition) return step.positions[token];
  return step.batch.token_types.empty() ? 0 : step.batch.token_types[token];
}

const Buffer& Embed::run(Step& step) {
  if (residual_) require_row_per_token(*residual_, step);
  output_.resize(step.positions.size());
  for (int token = 0; token < output_.rows(); token++) {
    const int row = index_of(step, token);
    require(row >= 0 && row < table_.rows() - offset_, "an index is outside its embedding table");
  }
  step.for_each_row(output_.rows(), [&](int token) {
    float* out = output_.row(token);
    table_.read_row(index_of(step, token) + offset_, out);
    if (scale_ != 1) std::transform(out, out + output_.width(), out, [scale = scale_](float x) { return x * scale; });
    if (residual_) step.kernels.add(out, residual_->row(token), output_.width(), out);
  });
  return output_;
}

Norm::Norm(const Buffer& input, bool subtract_mean, float epsilon, std::span<const float> gain,
           std::span<const float> bias, Buffer& output)
    : input_(input),
      group_(gain.size()),
      subtract_mean_(subtract_mean),
      epsilon_(epsilon),
      gain_(gain),
      bias_(bias),
      output_(output) {
  require(output.width() == input.width() && group_ > 0 && input.width() % group_ == 0 &&
              (bias.empty() || bias.size() == gain.size()),
          "a norm's widths differ");
  require(group_ == input.width() || group_ <= kMaxHeadDim, "the head size is not supported");
}

void Norm::normalize(const Kernels& kernels, const float* from, float* to) const {
  kernels.normalize(from, group_, subtract_mean_, epsilon_, gain_.data(), bias_.data(), to);
}

const Buffer& Norm::run(Step& step) {
  output_.resize(input_.rows());
  step.for_each_row(output_.rows(), [&](int row) {
    if (group_ == input_.width()) return normalize(step.kernels, input_.row(row), output_.row(row));
    alignas(64) float head[kMaxHeadDim];  // the kernel needs padding, which a head within a row lacks
    for (int first = 0; first < input_.width(); first += group_) {
      std::copy_n(input_.row(row) + first, group_, head);
      normalize(step.kernels, head, head);
      std::copy_n(head, group_, output_.row(row) + first);
    }
  });
  return output_;
}

Add::Add(const Buffer& left, const Buffer& right, Buffer& output) : left_(left), right_(right), output_(output) {
  require(left.width() == output.width() && right.width() == output.width(), "a sum's widths differ");
}

const Buffer& Add::run(Step& step) {
  require(left_.rows() == right_.rows(), "a sum's inputs differ in rows");
  output_.resize(left_.rows());
  step.for_each_row(output_.rows(), [&](int row) {
    step.kernels.add(left_.row(row), right_.row(row), output_.width(), output_.row(row));
  });
  return output_;
}

SelectOutputs::SelectOutputs(const Buffer& input, Buffer& output) : input_(input), output_(output) {
  require(output.width() == input.width(), "a selection's widths differ");
}

const Buffer& SelectOutputs::run(Step& step) {
  output_.resize(step.batch.output_rows.size());
  for (int row = 0; row < output_.rows(); row++)
    std::copy_n(input_.row(step.batch.output_rows[row]), input_.width(), output_.row(row));
  return output_;
}

}  // namespace tokenmill
