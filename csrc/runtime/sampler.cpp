#include "runtime/sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

namespace tokenmill {

// Stands for -inf, which the kernels would report as an overflow. Its weight is exactly 0 at any temperature.
constexpr float kBarred = -FLT_MAX;

// Everything is reserved here, because tasks must not throw. Untouched pages cost nothing.
Sampler::Sampler(const Kernels& kernels, int vocabulary)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      weights_(memory_.reserve<float>(2 * round_up(vocabulary, kBlockColumns))),
      adjusted_(weights_ + round_up(vocabulary, kBlockColumns)) {
  kept_.reserve(vocabulary);
  ranked_.reserve(vocabulary);
}

void Sampler::sample(const float* logits, const RowChoice& choice, const RowResult& result) {
  const float highest = kernels_.finite_max(logits, vocabulary_);
  result.token = 0;
  result.logprob = highest;
  if (std::isnan(highest)) return;
  const float log_total = std::log(kernels_.exponentiate(logits, vocabulary_, highest, 1, weights_));
  const auto logprob = [&](int32_t id) { return logits[id] - highest - log_total; };

  const float* adjusted = adjust(logits, choice);
  if (choice.params.given_token >= 0) {
    result.token = choice.params.given_token;
  } else if (adjusted == logits) {
    result.token = choose(logits, highest, choice.params, choice.params.temperature == 1);
  } else {
    const float best = kernels_.finite_max(adjusted, vocabulary_);
    result.token = best > kBarred ? choose(adjusted, best, choice.params, false) : kNoToken;
  }
  result.logprob = result.token == kNoToken ? 0 : logprob(result.token);

  rank_best(adjusted, result.candidate_ids);
  std::ranges::transform(result.candidate_ids, result.candidate_logprobs.begin(), logprob);
  std::ranges::transform(result.candidate_ids, result.candidate_logits.begin(),
                         [&](int32_t id) { return adjusted[id] > kBarred ? adjusted[id] : -INFINITY; });
  rank_best(logits, result.top_ids);
  std::ranges::transform(result.top_ids, result.top_logprobs.begin(), logprob);
}

// Gives `logits` itself if nothing changes.
const float* Sampler::adjust(const float* logits, const RowChoice& choice) {
  if (choice.adjustments.empty() && !choice.mask) return logits;
  std::copy_n(logits, vocabulary_, adjusted_);
  for (const Adjustment& each : choice.adjustments) {
    const float logit = logits[each.token];
    const float penalised = logit > 0 ? logit / each.repetition : logit * each.repetition;
    adjusted_[each.token] = std::clamp(std::min(penalised, FLT_MAX) + each.shift, kBarred, FLT_MAX);
  }
  for (int first = 0; choice.mask && first < vocabulary_; first += kMaskBits) {
    uint32_t barred = ~choice.mask[first / kMaskBits];
    if (barred == ~0u) {
      std::fill_n(adjusted_ + first, kMaskBits, kBarred);
    } else {
      for (; barred; barred &= barred - 1) adjusted_[first + std::countr_zero(barred)] = kBarred;
    }
  }
  return adjusted_;
}

// The ids of the highest logits, highest first.
void Sampler::rank_best(const float* logits, std::span<int32_t> ids) {
  if (ids.empty()) return;
  keep_best(logits, ids.size());
  std::sort(kept_.begin(), kept_.end(), is_better);
  std::ranges::transform(kept_, ids.begin(), &Candidate::id);
}

// `has_weights`: weights_ already belong to these logits and this temperature.
int32_t Sampler::choose(const float* logits, float highest, const SamplingRow& params, bool has_weights) {
  if (params.temperature == 0) return std::find(logits, logits + vocabulary_, highest) - logits;
  if (!has_weights)
    kernels_.exponentiate(logits, vocabulary_, highest, std::clamp(1 / params.temperature, FLT_MIN, FLT_MAX), weights_);

  double total = 0;
  if (params.top_k > 0 && params.top_k < vocabulary_) {
    keep_best(logits, params.top_k);
    std::sort(kept_.begin(), kept_.end(), [](Candidate a, Candidate b) { return a.id < b.id; });
    total = kept_mass();
  } else {
    for (int id = 0; id < vocabulary_; id++) total += weights_[id];
    // Even all tokens this light together weigh less than what top-p cuts off.
    const float negligible = (1 - params.top_p) * total / vocabulary_ / 2;
    kept_.clear();
    for (int id = 0; id < vocabulary_; id++)
      if (weights_[id] > negligible) kept_.push_back({logits[id], id});
  }
  if (params.top_p < 1) {
    keep_mass(params.top_p * total);
    total = kept_mass();
  }
  if (params.min_p > 0) {
    const float least = params.min_p * weights_[std::min_element(kept_.begin(), kept_.end(), is_better)->id];
    std::erase_if(kept_, [&](Candidate candidate) { return weights_[candidate.id] < least; });
    total = kept_mass();
  }

  double remaining = params.uniform * total;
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
