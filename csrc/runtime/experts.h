// A mixture of experts. Rows are sorted by the expert that they chose, and each expert that has any multiplies them
// through a row map, so a step reads the chosen experts once and the others not at all.
#pragma once

#include "runtime/product.h"
#include "runtime/routing.h"

namespace tokenmill {

class Experts : public Op {
 public:
  // `matrices` and `biases` are [expert][gate if there is one, up, down]. `inner` and `results` are room for a row per
  // choice, and may be shared with other layers.
  Experts(const Buffer& input, const Buffer& router_logits, const std::vector<const Matrix*>& matrices,
          const std::vector<std::span<const float>>& biases, Activation activation, const Routing& routing,
          const Buffer* residual, Buffer& inner, Buffer& results, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  std::span<ExpertChoice> choices_of(int token) {
    return {&choices_[size_t(token) * routing_.top_k], size_t(routing_.top_k)};
  }
  void sort_by_expert();
  void multiply(Step& step, std::vector<Product>& products, const int32_t* sources);
  void mix(int token);

  const Buffer &input_, &router_logits_;
  Routing routing_;
  const Buffer* residual_;
  Buffer &inner_, &results_, &output_;
  std::vector<Product> widening_, narrowing_;  // per expert

  // In this step.
  std::vector<ExpertChoice> choices_;  // [token][top_k], the best first
  std::vector<int> first_rows_;        // per expert, and the total
  std::vector<int32_t> tokens_;        // per row
  std::vector<Product*> chosen_;
};

}  // namespace tokenmill
