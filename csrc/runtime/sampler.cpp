#include "runtime/sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace tokenmill {

// Everything is reserved here, because tasks must not throw. Untouched pages cost nothing.
Sampler::Sampler(const Kernels& kernels, int vocabulary)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      weights_(memory_.reserve<float>(round_up(vocabulary, kBlockColumns))) {
  kept_.reserve(vocabulary);
  ranked_.reserve(vocabulary);
}

Drawn Sampler::draw(const float* logits, const Draw& draw) {
  const float highest = kernels_.finite_max(logits, vocabulary_);
  if (std::isnan(highest)) return {0, highest};
  const float log_total = std::log(kernels_.exponentiate(logits, vocabulary_, highest, 1, weights_));
  const int32_t token = draw.given_token >= 0 ? draw.given_token : choose(logits, highest, draw);
  return {token, logits[token] - highest - log_total};
}

void Sampler::best(const float* logits, std::span<int32_t> ids, std::span<float> values) {
  keep_best(logits, ids.size());
  std::sort(kept_.begin(), kept_.end(), is_better);
  for (size_t i = 0; i < kept_.size(); i++) {
    ids[i] = kept_[i].id;
    values[i] = kept_[i].logit;
  }
}

// Expects weights_ at temperature 1.
int32_t Sampler::choose(const float* logits, float highest, const Draw& draw) {
  if (draw.temperature == 0) return std::find(logits, logits + vocabulary_, highest) - logits;
  if (draw.temperature != 1)
    kernels_.exponentiate(logits, vocabulary_, highest, std::clamp(1 / draw.temperature, FLT_MIN, FLT_MAX), weights_);

  double total = 0;
  if (draw.top_k > 0 && draw.top_k < vocabulary_) {
    keep_best(logits, draw.top_k);
    std::sort(kept_.begin(), kept_.end(), [](Candidate a, Candidate b) { return a.id < b.id; });
    total = kept_mass();
  } else {
    for (int id = 0; id < vocabulary_; id++) total += weights_[id];
    // Even all tokens this light together weigh less than what top-p cuts off.
    const float negligible = (1 - draw.top_p) * total / vocabulary_ / 2;
    kept_.clear();
    for (int id = 0; id < vocabulary_; id++)
      if (weights_[id] > negligible) kept_.push_back({logits[id], id});
  }
  if (draw.top_p < 1) {
    keep_mass(draw.top_p * total);
    total = kept_mass();
  }

  double remaining = draw.uniform * total;
  for (Candidate candidate : kept_)
    if ((remaining -= weights_[candidate.id]) < 0) return candidate.id;
  return std::min_element(kept_.begin(), kept_.end(), is_better)->id;  // rounding left a crumb
}

// In no particular order. Once the list has filled, few logits clear its floor, so this is one cheap pass.
void Sampler::keep_best(const float* logits, int count) {
  const auto trim = [&] {
    std::nth_element(kept_.begin(), kept_.begin() + count - 1, kept_.end(), is_better);
    kept_.resize(count);
    return kept_.back().logit;
  };
  kept_.clear();
  float floor = -INFINITY;
  for (int id = 0, end = vocabulary_; id < end; id++) {
    if (logits[id] <= floor) [[likely]]
      continue;
    kept_.push_back({logits[id], id});
    if (std::ssize(kept_) == 2 * count) floor = trim();
  }
  trim();
}

// Leaves the fewest best candidates that weigh `mass`, in their order. The last of them is found by halving.
void Sampler::keep_mass(double mass) {
  ranked_ = kept_;
  auto low = ranked_.begin(), high = ranked_.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, is_better);
    double better_half = 0;
    for (auto candidate = low; candidate != middle; ++candidate) better_half += weights_[candidate->id];
    if (better_half >= mass) {
      high = middle;
    } else {
      mass -= better_half;
      low = middle;
    }
  }
  std::erase_if(kept_, [last = *low](Candidate candidate) { return is_better(last, candidate); });
}

double Sampler::kept_mass() const {
  double mass = 0;
  for (Candidate candidate : kept_) mass += weights_[candidate.id];
  return mass;
}

}  // namespace tokenmill
