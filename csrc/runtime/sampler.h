// Draws a token from a row of logits: exactly, over the whole vocabulary, and without sorting it.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/buffer.h"

namespace tokenmill {

// DRAW in tokenmill/ops/batch.py, which says what the fields mean.
struct Draw {
  double uniform;
  float temperature;
  float top_p;
  int32_t top_k;
  int32_t given_token;
};

struct Drawn {
  int32_t token;
  float logprob;  // NaN if any logit is not finite
};

// One thread's sampler, with its working memory.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary);

  Drawn draw(const float* logits, const Draw& draw);
  // The highest logits and their ids, highest first.
  void best(const float* logits, std::span<int32_t> ids, std::span<float> values);

 private:
  struct Candidate {
    float logit;
    int32_t id;
  };
  static bool is_better(Candidate a, Candidate b) { return a.logit > b.logit || (a.logit == b.logit && a.id < b.id); }

  int32_t choose(const float* logits, float highest, const Draw& draw);
  void keep_best(const float* logits, int count);
  void keep_mass(double mass);
  double kept_mass() const;

  const Kernels& kernels_;
  int vocabulary_;
  Scratch memory_;
  float* weights_;  // per id
  std::vector<Candidate> kept_, ranked_;
};

}  // namespace tokenmill
