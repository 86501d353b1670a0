// The end of a step: a token for each row of logits. tokenmill/ops/batch.py says what the arrays mean.
#pragma once

#include "runtime/op.h"
#include "runtime/sampler.h"

namespace tokenmill {

struct SamplingMetadata {
  std::span<const SamplingRow> rows;  // per output row
  std::span<const Adjustment> adjustments;
  std::span<const int32_t> masked_outputs;
  std::span<const uint32_t> masks;
};

// Each holds a RowResult's field for one output row after another.
struct Results {
  std::span<int32_t> tokens;
  std::span<float> logprobs;
  std::span<int32_t> candidate_ids;
  std::span<float> candidate_logits, candidate_logprobs;
  std::span<int32_t> top_ids;
  std::span<float> top_logprobs;
  std::span<float> logits;  // [output rows][vocabulary], or empty
};

// Takes a sampler for each of the pool's threads.
void sample_rows(ThreadPool& pool, std::span<Sampler> samplers, const Buffer& logits, const SamplingMetadata& sampling,
                 const Results& results);

}  // namespace tokenmill
