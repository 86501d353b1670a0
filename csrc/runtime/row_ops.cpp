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

Norm::Norm(const Buffer& input, int group, bool subtract_mean, float epsilon, std::span<const float> gain,
           std::span<const float> bias, Buffer& output)
    : input_(input),
      group_(group),
      gain_length_(gain.size()),
      subtract_mean_(subtract_mean),
      epsilon_(epsilon),
      gain_(gain),
      bias_(bias),
      output_(output) {
  require(output.width() == input.width() && group_ > 0 && input.width() % group_ == 0 &&
              (bias.empty() || bias.size() == gain.size()),
          "a norm's widths differ");
  require(gain_length_ == group_ || (gain_length_ == input.width() && group_ % kBlockColumns == 0),
          "a norm's gain does not suit its groups");
  require(group_ == input.width() || group_ % kBlockColumns == 0 || group_ <= kMaxHeadDim,
          "the head size is not supported");
}

void Norm::normalize(const Kernels& kernels, const float* from, int first_column, float* to) const {
  const int offset = first_column % gain_length_;
  const float* bias = bias_.data() ? bias_.data() + offset : nullptr;
  kernels.normalize(from, group_, subtract_mean_, epsilon_, gain_.data() + offset, bias, to);
}

const Buffer& Norm::run(Step& step) {
  output_.resize(input_.rows());
  // The kernel needs padding, which a group within a row may lack.
  const bool needs_copy = group_ < input_.width() && group_ % kBlockColumns != 0;
  step.for_each_row(output_.rows(), [&](int row) {
    alignas(64) float head[kMaxHeadDim];
    for (int first = 0; first < input_.width(); first += group_) {
      if (needs_copy) {
        std::copy_n(input_.row(row) + first, group_, head);
        normalize(step.kernels, head, first, head);
        std::copy_n(head, group_, output_.row(row) + first);
      } else {
        normalize(step.kernels, input_.row(row) + first, first, output_.row(row) + first);
      }
    }
  });
  return output_;
}

Add::Add(const Buffer& left, const Buffer& right, float scale, Buffer& output)
    : left_(left), right_(right), scale_(scale), output_(output) {
  require(left.width() == output.width() && right.width() == output.width(), "a sum's widths differ");
}

const Buffer& Add::run(Step& step) {
  require(left_.rows() == right_.rows(), "a sum's inputs differ in rows");
  output_.resize(left_.rows());
  step.for_each_row(output_.rows(), [&](int row) {
    float* out = output_.row(row);
    step.kernels.add(left_.row(row), right_.row(row), output_.width(), out);
    if (scale_ != 1) std::transform(out, out + output_.width(), out, [scale = scale_](float x) { return x * scale; });
  });
  return output_;
}

Gate::Gate(const Buffer& gate, const Buffer& input, Activation activation, const Buffer* residual, Buffer& output)
    : gate_(gate), input_(input), activation_(activation), residual_(residual), output_(output) {
  require((gate.width() == 1 || gate.width() == input.width()) && output.width() == input.width() &&
              (!residual || residual->width() == input.width()),
          "a gate's widths differ");
}

const Buffer& Gate::run(Step& step) {
  require(gate_.rows() == input_.rows() && (!residual_ || residual_->rows() == input_.rows()),
          "a gate's inputs differ in rows");
  output_.resize(input_.rows());
  step.for_each_row(output_.rows(), [&](int row) {
    float* out = output_.row(row);
    if (gate_.width() == 1) std::fill_n(out, output_.width(), *gate_.row(row));
    const float* gates = gate_.width() == 1 ? out : gate_.row(row);
    const float* residual = residual_ ? residual_->row(row) : nullptr;
    step.kernels.finish_strip({activation_},
                              {gates, nullptr, input_.row(row), nullptr, 1, output_.width(), residual, out, 0});
  });
  return output_;
}

ImageRows::ImageRows(const Buffer* input, int start, bool adds, Buffer& output)
    : input_(input), start_(start), adds_(adds), output_(output) {
  require(start >= 0 && (!input || input->width() == output.width()), "the widths of image rows differ");
}

const Buffer& ImageRows::run(Step& step) {
  const ImageInputs& images = step.batch.images;
  const size_t width = output_.width(), columns = images.rows.empty() ? 0 : images.features.size() / images.rows.size();
  require(images.rows.empty() || start_ + width <= columns, "the features are too narrow");
  if (input_) require_row_per_token(*input_, step);
  output_.resize(step.positions.size());
  step.for_each_row(output_.rows(), [&](int row) {
    input_ ? std::copy_n(input_->row(row), width, output_.row(row)) : std::fill_n(output_.row(row), width, 0.0f);
  });
  step.for_each_row(images.rows.size(), [&](int index) {
    const float* features = &images.features[index * columns + start_];
    float* out = output_.row(images.rows[index]);
    for (size_t i = 0; i < width; i++) out[i] = adds_ ? out[i] + features[i] : features[i];
  });
  return output_;
}

SelectColumns::SelectColumns(const Buffer& input, int start, Buffer& output)
    : input_(input), start_(start), output_(output) {
  require(start >= 0 && output.width() <= input.width() - start, "there are no such columns");
}

const Buffer& SelectColumns::run(Step& step) {
  output_.resize(input_.rows());
  step.for_each_row(output_.rows(),
                    [&](int row) { std::copy_n(input_.row(row) + start_, output_.width(), output_.row(row)); });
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
