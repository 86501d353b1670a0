// The op that is one Product of all rows.
#pragma once

#include "runtime/product.h"

namespace tokenmill {

class Linear : public Op {
 public:
  Linear(const Buffer& input, const std::vector<const Matrix*>& matrices,
         const std::vector<std::span<const float>>& biases, Finish finish, bool gated, const Buffer* residual,
         const std::vector<Buffer*>& outputs)
      : product_(input, matrices, biases, finish, gated, residual, outputs),
        input_(input),
        residual_(residual),
        outputs_(outputs) {}

  const Buffer& run(Step& step) override {
    require(!residual_ || residual_->rows() == input_.rows(), "a product's inputs differ in rows");
    for (Buffer* output : outputs_) output->resize(input_.rows());
    if (input_.rows() > 0) {
      Product* const products[] = {&product_};
      product_.assign(0, input_.rows());
      Product::run(step, products);
    }
    return *outputs_[0];
  }

 private:
  Product product_;
  const Buffer& input_;
  const Buffer* residual_;
  std::vector<Buffer*> outputs_;
};

}  // namespace tokenmill
