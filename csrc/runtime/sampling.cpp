#include "runtime/sampling.h"

namespace tokenmill {
namespace {

void check(const SamplingMetadata& sampling, const Results& results, size_t rows, int vocabulary) {
  const size_t logits = rows * vocabulary, candidates = results.candidate_ids.size(), top = results.top_ids.size();
  require(sampling.rows.size() == rows && results.tokens.size() == rows && results.logprobs.size() == rows &&
              candidates <= logits && results.candidate_logits.size() == candidates &&
              results.candidate_logprobs.size() == candidates && top <= logits && results.top_logprobs.size() == top &&
              (results.logits.empty() || results.logits.size() == logits),
          "the sampling rows and results do not match the output rows");
  for (const SamplingRow& params : sampling.rows)
    require(params.given_token < vocabulary && params.temperature >= 0 && params.top_p >= 0,
            "a sampling row is out of range");
  for (const Adjustment& each : sampling.adjustments)
    require(each.token >= 0 && each.token < vocabulary && each.repetition > 0, "an adjustment is out of range");
  require(std::ranges::is_sorted(sampling.adjustments, {}, &Adjustment::output) &&
              std::ranges::is_sorted(sampling.masked_outputs),
          "the adjustments and masks are not in the order of their outputs");
  require(sampling.masks.size() == sampling.masked_outputs.size() * ceil_div(vocabulary, kMaskBits),
          "the masks do not match the vocabulary");
}

RowChoice choice_of(const SamplingMetadata& sampling, int row, int vocabulary) {
  // Not equal_range, whose result type Clang cannot compile with libstdc++ before version 16.
  const auto first = std::ranges::lower_bound(sampling.adjustments, row, {}, &Adjustment::output);
  const auto last = std::ranges::upper_bound(sampling.adjustments, row, {}, &Adjustment::output);
  const auto masked = std::ranges::lower_bound(sampling.masked_outputs, row);
  const bool has_mask = masked != sampling.masked_outputs.end() && *masked == row;
  const size_t mask_start = (masked - sampling.masked_outputs.begin()) * ceil_div(vocabulary, kMaskBits);
  return {sampling.rows[row], {first, last}, has_mask ? &sampling.masks[mask_start] : nullptr};
}

}  // namespace

void sample_rows(ThreadPool& pool, std::span<Sampler> samplers, const Buffer& logits, const SamplingMetadata& sampling,
                 const Results& results) {
  const size_t rows = logits.rows();
  check(sampling, results, rows, logits.width());
  pool.for_each(rows, [&](int row, int thread) {
    const auto part = [&](auto all) { return all.subspan(row * (all.size() / rows), all.size() / rows); };
    samplers[thread].sample(
        logits.row(row), choice_of(sampling, row, logits.width()),
        {results.tokens[row], results.logprobs[row], part(results.candidate_ids), part(results.candidate_logits),
         part(results.candidate_logprobs), part(results.top_ids), part(results.top_logprobs)});
    std::copy_n(logits.row(row), part(results.logits).size(), part(results.logits).begin());
  });
}

}  // namespace tokenmill
