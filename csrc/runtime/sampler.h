// Draws a token from a row of logits: exactly, over the whole vocabulary, and without sorting it.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/buffer.h"

namespace tokenmill {

// SAMPLING_ROW in tokenmill/ops/batch.py, which says what the fields mean.
struct SamplingRow {
  double uniform;
  float temperature;
  float top_p;
  int32_t top_k;
  float min_p;
  int32_t given_token;
};

// ADJUSTMENT, likewise.
struct Adjustment {
  int32_t output;
  int32_t token;
  float repetition;
  float shift;
};

constexpr int kMaskBits = 32;
constexpr int32_t kNoToken = -1;

struct RowChoice {
  SamplingRow params;
  std::span<const Adjustment> adjustments;
  const uint32_t* mask;  // or null
};

// One row of Samples, likewise.
struct RowResult {
  int32_t& token;
  float& logprob;  // NaN if any logit is not finite, and then the lists are left alone
  std::span<int32_t> candidate_ids;
  std::span<float> candidate_logits, candidate_logprobs;
  std::span<int32_t> top_ids;
  std::span<float> top_logprobs;
};

// One thread's sampler, with its working memory.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary);

  void sample(const float* logits, const RowChoice& choice, const RowResult& result);

 private:
  struct Candidate {
    float logit;
    int32_t id;
  };
  static bool is_better(Candidate a, Candidate b) { return a.logit > b.logit || (a.logit == b.logit && a.id < b.id); }

  const float* adjust(const float* logits, const RowChoice& choice);
  void rank_best(const float* logits, std::span<int32_t> ids);
  int32_t choose(const float* logits, float highest, const SamplingRow& params, bool has_weights);
  void keep_best(const float* logits, int count);
  void keep_mass(double mass);
  double kept_mass() const;

  const Kernels& kernels_;
  int vocabulary_;
  Scratch memory_;
  float *weights_, *adjusted_;  // per id
  std::vector<Candidate> kept_, ranked_;
};

}  // namespace tokenmill
