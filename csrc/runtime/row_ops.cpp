#include "runtime/row_ops.h"

namespace tokenmill {

Embed::Embed(const Matrix& table, bool by_position, const Buffer* residual, Buffer& output)
    : table_(table), by_position_(by_position), residual_(residual), output_(output) {
  require(output.width() == table.columns() && (!residual || residual->width() == output.width()),
          "an embedding's widths differ");
}

const Buffer& Embed::run(Step& step) {
  const std::span<const int32_t> indices = by_position_ ? step.positions : step.batch.token_ids;
  for (int32_t index : indices) require(index >= 0 && index < table_.rows(), "an index is outside its embedding table");
  output_.resize(indices.size());
  step.for_each_row(output_.rows(), [&](int row) {
    table_.read_row(indices[row], output_.row(row));
    if (residual_) step.kernels.add(output_.row(row), residual_->row(row), output_.width(), output_.row(row));
  });
  return output_;
}

Norm::Norm(const Buffer& input, bool subtract_mean, float epsilon, std::span<const float> gain,
           std::span<const float> bias, Buffer& output)
    : input_(input), subtract_mean_(subtract_mean), epsilon_(epsilon), gain_(gain), bias_(bias), output_(output) {
  require(output.width() == input.width() && std::ssize(gain) == input.width() &&
              (bias.empty() || bias.size() == gain.size()),
          "a norm's widths differ");
}

const Buffer& Norm::run(Step& step) {
  output_.resize(input_.rows());
  step.for_each_row(output_.rows(), [&](int row) {
    step.kernels.normalize(input_.row(row), input_.width(), subtract_mean_, epsilon_, gain_.data(), bias_.data(),
                           output_.row(row));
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
