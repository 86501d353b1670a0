#include "runtime/program.h"

#include <chrono>
#include <utility>

namespace tokenmill {

Program::Program(const Kernels& kernels, ThreadPool& pool, const KvCache& cache, std::vector<Op*> ops,
                 const Buffer& output)
    : step_{kernels, pool}, cache_(cache), ops_(std::move(ops)), output_(output), traces_(ops_.size() + 1) {
  step_.per_thread.resize(pool.size());
  for (int thread = 0; thread < pool.size(); thread++) samplers_.emplace_back(kernels, output.width());
}

void Program::run(const Batch& batch, std::span<const Draw> draws, const Results& results) {
  const auto reservation = step_.pool.reserve();
  begin_step(batch);
  auto lap = [last = std::chrono::steady_clock::now()]() mutable {
    const auto previous = std::exchange(last, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(last - previous).count();
  };
  for (size_t i = 0; i < ops_.size(); i++) {
    const Buffer& output = ops_[i]->run(step_);
    traces_[i] = {lap()};
    if (output.rows() > 0)
      std::copy_n(output.row(output.rows() - 1), traces_[i].excerpt.size(), traces_[i].excerpt.begin());
  }
  sample(draws, results);
  traces_.back() = {lap()};
}

// Checks every index once, so that the ops need not.
void Program::begin_step(const Batch& batch) {
  step_.batch = batch;
  step_.number++;
  step_.positions.clear();
  step_.tables.clear();
  for (int32_t block : batch.block_table) require(block >= 0 && block < cache_.blocks, "a block is outside the cache");
  for (const Chunk& chunk : batch.chunks) {
    const int64_t end = int64_t{chunk.first_position} + chunk.tokens;
    require(chunk.first_position >= 0 && chunk.tokens > 0 && chunk.table_start >= 0 &&
                end <= (std::ssize(batch.block_table) - chunk.table_start) * kBlockTokens,
            "a chunk is outside its block table");
    for (int position = chunk.first_position; position < end; position++) {
      step_.positions.push_back(position);
      step_.tables.push_back(&batch.block_table[chunk.table_start]);
    }
  }
  require(step_.positions.size() == batch.token_ids.size(), "the chunks do not add up to the tokens");
  for (int32_t row : batch.output_rows) require(row >= 0 && row < std::ssize(batch.token_ids), "no such output row");
}

void Program::sample(std::span<const Draw> draws, const Results& results) {
  const size_t rows = output_.rows(), vocabulary = output_.width();
  const size_t candidates = rows ? results.candidate_ids.size() / rows : 0;
  require(draws.size() == rows && results.tokens.size() == rows && results.logprobs.size() == rows &&
              candidates <= vocabulary && results.candidate_logits.size() == results.candidate_ids.size() &&
              (results.logits.empty() || results.logits.size() == rows * vocabulary),
          "the draws and results do not match the output rows");
  for (const Draw& draw : draws)
    require(draw.given_token < output_.width() && draw.temperature >= 0 && draw.top_p >= 0, "a draw is out of range");

  step_.pool.for_each(rows, [&](int row, int thread) {
    const float* logits = output_.row(row);
    const Drawn drawn = samplers_[thread].draw(logits, draws[row]);
    results.tokens[row] = drawn.token;
    results.logprobs[row] = drawn.logprob;
    if (candidates && drawn.logprob == drawn.logprob)
      samplers_[thread].best(logits, results.candidate_ids.subspan(row * candidates, candidates),
                             results.candidate_logits.subspan(row * candidates, candidates));
    if (!results.logits.empty()) std::copy_n(logits, vocabulary, &results.logits[row * vocabulary]);
  });
}

size_t Program::scratch_bytes() const {
  size_t bytes = step_.shared.bytes();
  for (const Scratch& scratch : step_.per_thread) bytes += scratch.bytes();
  return bytes;
}

}  // namespace tokenmill
