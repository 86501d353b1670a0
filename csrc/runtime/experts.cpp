#include "runtime/experts.h"

#include <cmath>
#include <numeric>

namespace tokenmill {

Experts::Experts(const Buffer& input, const Buffer& router_logits, const std::vector<const Matrix*>& matrices,
                 Activation activation, int top_k, bool renormalize, const Buffer* residual, Buffer& inner,
                 Buffer& results, Buffer& output)
    : input_(input),
      router_logits_(router_logits),
      top_k_(top_k),
      renormalize_(renormalize),
      residual_(residual),
      inner_(inner),
      results_(results),
      output_(output) {
  using Biases = std::vector<std::span<const float>>;
  const int experts = router_logits.width();
  require(std::ssize(matrices) == 3 * experts && top_k > 0 && top_k <= experts,
          "the router does not match its experts");
  require(results.width() == output.width() && (!residual || residual->width() == output.width()),
          "the experts' widths differ");
  for (auto gate = matrices.begin(); gate != matrices.end(); gate += 3) {
    widening_.push_back(Product(input, {gate[0], gate[1]}, Biases(2), {activation}, true, nullptr, {&inner}));
    narrowing_.push_back(Product(inner, {gate[2]}, Biases(1), {Activation::kNone}, false, nullptr, {&results}));
  }
}

const Buffer& Experts::run(Step& step) {
  const int tokens = input_.rows();
  require(router_logits_.rows() == tokens && (!residual_ || residual_->rows() == tokens),
          "the experts' inputs differ in rows");
  output_.resize(tokens);
  choices_.resize(size_t(tokens) * top_k_);
  inner_.resize(choices_.size());
  results_.resize(choices_.size());
  step.for_each_row(tokens, [&](int token) { route(token); });
  sort_by_expert();
  multiply(step, widening_, tokens_.data());
  multiply(step, narrowing_, nullptr);
  step.for_each_row(tokens, [&](int token) { mix(token); });
  return output_;
}

// A logit that is not a number still leads to valid experts, and to shares that are not numbers.
void Experts::route(int token) {
  const float* logits = router_logits_.row(token);
  const int experts = router_logits_.width();
  const std::span<Choice> choices = choices_of(token);
  for (int expert = 0; expert < experts; expert++) {  // an insertion sort that keeps only the best
    int rank = std::min(expert, top_k_);
    for (; rank > 0 && logits[expert] > logits[choices[rank - 1].expert]; rank--)
      if (rank < top_k_) choices[rank] = choices[rank - 1];
    if (rank < top_k_) choices[rank].expert = expert;
  }

  const float highest = logits[choices[0].expert];
  float all = 0, chosen = 0;
  for (int expert = 0; expert < experts; expert++) all += std::exp(logits[expert] - highest);
  for (Choice& choice : choices) chosen += choice.share = std::exp(logits[choice.expert] - highest) / all;
  if (renormalize_)
    for (Choice& choice : choices) choice.share /= chosen;
}

// A counting sort. Each expert's counter starts at its end and is left at its first row.
void Experts::sort_by_expert() {
  first_rows_.assign(router_logits_.width() + 1, 0);
  for (const Choice& choice : choices_) first_rows_[choice.expert]++;
  std::partial_sum(first_rows_.begin(), first_rows_.end(), first_rows_.begin());
  tokens_.resize(choices_.size());
  for (int token = input_.rows() - 1; token >= 0; token--)
    for (Choice& choice : choices_of(token)) {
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
  const auto add = [&](const float* row, float share) {
    for (int i = 0; i < width; i++) out[i] += share * row[i];
  };
  for (const Choice& choice : choices_of(token)) add(results_.row(choice.row), choice.share);
  if (residual_) add(residual_->row(token), 1);
}

}  // namespace tokenmill
