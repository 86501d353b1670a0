#include "runtime/experts.h"

#include <numeric>

namespace tokenmill {

Experts::Experts(const Buffer& input, const Buffer& router_logits, const std::vector<const Matrix*>& matrices,
                 const std::vector<std::span<const float>>& biases, Activation activation, const Routing& routing,
                 const Buffer* residual, Buffer& inner, Buffer& results, Buffer& output)
    : input_(input),
      router_logits_(router_logits),
      routing_(routing),
      residual_(residual),
      inner_(inner),
      results_(results),
      output_(output) {
  const size_t experts = router_logits.width(), each = matrices.size() / experts;
  const bool gated = each == 3;
  require((gated || each == 2) && matrices.size() == each * experts && biases.size() == matrices.size() &&
              routing.scales.size() == experts && routing.is_valid(),
          "the router does not match its experts");
  require(results.width() == output.width() && (!residual || residual->width() == output.width()),
          "the experts' widths differ");
  for (size_t first = 0, down = each - 1; first < matrices.size(); first += each, down += each) {
    widening_.push_back(Product(input, {matrices.begin() + first, matrices.begin() + down},
                                {biases.begin() + first, biases.begin() + down}, {activation}, gated, nullptr,
                                {&inner}));
    narrowing_.push_back(
        Product(inner, {matrices[down]}, {biases[down]}, {Activation::kNone}, false, nullptr, {&results}));
  }
}

const Buffer& Experts::run(Step& step) {
  const int tokens = input_.rows();
  require(router_logits_.rows() == tokens && (!residual_ || residual_->rows() == tokens),
          "the experts' inputs differ in rows");
  output_.resize(tokens);
  choices_.resize(size_t(tokens) * routing_.top_k);
  inner_.resize(choices_.size());
  results_.resize(choices_.size());
  const size_t room = routing_.scratch_floats();
  float* scratch = step.shared.reserve<float>(tokens * room);
  step.for_each_row(tokens, [&](int token) {
    routing_.choose(router_logits_.row(token), scratch + token * room, choices_of(token));
  });
  sort_by_expert();
  multiply(step, widening_, tokens_.data());
  multiply(step, narrowing_, nullptr);
  step.for_each_row(tokens, [&](int token) { mix(token); });
  return output_;
}

// A counting sort. Each expert's counter starts at its end and is left at its first row.
void Experts::sort_by_expert() {
  first_rows_.assign(router_logits_.width() + 1, 0);
  for (const ExpertChoice& choice : choices_) first_rows_[choice.expert]++;
  std::partial_sum(first_rows_.begin(), first_rows_.end(), first_rows_.begin());
  tokens_.resize(choices_.size());
  for (int token = input_.rows() - 1; token >= 0; token--)
    for (ExpertChoice& choice : choices_of(token)) {
      choice.row = --first_rows_[choice.expert];
      tokens_[choice.row] = token;
    }
}

void Experts::multiply(Step& step, std::vector<Product>& products, const int32_t* sources) {
  chosen_.clear();
  for (size_t expert = 0; expert < products.size(); expert++)
    if (const int rows = first_rows_[expert + 1] - first_rows_[expert]) {
      products[expert].assign(first_rows_[expert], rows, sources);
      chosen_.push_back(&products[expert]);
    }
  Product::run(step, chosen_);
}

// In the token's own order of choice, which no other token can change.
void Experts::mix(int token) {
  const int width = output_.width();
  float* __restrict out = output_.row(token);
  std::fill_n(out, width, 0.0f);
  const auto add = [&](const float* row, float weight) {
    for (int i = 0; i < width; i++) out[i] += weight * row[i];
  };
  for (const ExpertChoice& choice : choices_of(token)) add(results_.row(choice.row), choice.weight);
  if (residual_) add(residual_->row(token), 1);
}

}  // namespace tokenmill
