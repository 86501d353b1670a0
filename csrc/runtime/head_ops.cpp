#include "runtime/head_ops.h"

namespace tokenmill {

HeadLinear::HeadLinear(const Buffer& input, const std::vector<const Matrix*>& matrices, Buffer& heads, Buffer& results,
                       Buffer& output)
    : input_(input), heads_(heads), results_(results), output_(output) {
  const int count = matrices.size();
  require(count > 0 && input.width() % count == 0 && heads.width() <= input.width() / count &&
              output.width() == count * results.width(),
          "the heads' widths differ");
  for (const Matrix* matrix : matrices)
    products_.push_back(
        Product(heads, {matrix}, {std::span<const float>()}, {Activation::kNone}, false, nullptr, {&results}));
  for (Product& product : products_) all_products_.push_back(&product);
}

const Buffer& HeadLinear::run(Step& step) {
  const int tokens = input_.rows(), count = products_.size(), head_dim = input_.width() / count;
  output_.resize(tokens);
  if (tokens == 0) return output_;
  heads_.resize(count * tokens);
  results_.resize(count * tokens);
  step.for_each_row(tokens, [&](int token) {
    for (int head = 0; head < count; head++) {
      const float* end = input_.row(token) + (head + 1) * head_dim;
      std::copy(end - heads_.width(), end, heads_.row(head * tokens + token));
    }
  });
  for (int head = 0; head < count; head++) products_[head].assign(head * tokens, tokens);
  Product::run(step, all_products_);
  step.for_each_row(tokens, [&](int token) {
    for (int head = 0; head < count; head++)
      std::copy_n(results_.row(head * tokens + token), results_.width(), output_.row(token) + head * results_.width());
  });
  return output_;
}

JoinHeads::JoinHeads(const Buffer& first, const Buffer& second, int heads, Buffer& output)
    : first_(first), second_(second), heads_(heads), output_(output) {
  require(heads > 0 && first.width() % heads == 0 && second.width() % heads == 0 &&
              output.width() == first.width() + second.width(),
          "the heads' widths differ");
}

const Buffer& JoinHeads::run(Step& step) {
  require(first_.rows() == second_.rows(), "the inputs to be joined differ in rows");
  const int first_dim = first_.width() / heads_, second_dim = second_.width() / heads_;
  output_.resize(first_.rows());
  step.for_each_row(output_.rows(), [&](int row) {
    float* next = output_.row(row);
    for (int head = 0; head < heads_; head++) {
      next = std::copy_n(first_.row(row) + head * first_dim, first_dim, next);
      next = std::copy_n(second_.row(row) + head * second_dim, second_dim, next);
    }
  });
  return output_;
}

}  // namespace tokenmill
