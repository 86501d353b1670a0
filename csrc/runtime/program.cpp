#include "runtime/program.h"

#include <chrono>
#include <utility>

namespace tokenmill {
namespace {

void check_blocks(const Batch& batch, const KvCache& cache) {
  require(batch.block_table.has_row(cache.group), "the block table lacks a group");
  const std::span<const int32_t> table = batch.block_table.row(cache.group);
  const auto check = [&](int table_start, int first_seen, int tokens, const char* problem) {
    require(table_start >= 0 && tokens > 0 && tokens <= (std::ssize(table) - table_start) * kBlockTokens, problem);
    for (int entry = first_seen / kBlockTokens; entry < ceil_div(tokens, kBlockTokens); entry++)
      require(table[table_start + entry] >= 0 && table[table_start + entry] < cache.blocks,
              "a block is outside the cache");
  };
  for (const Source& source : batch.sources)
    check(source.table_start, 0, source.tokens, "a source is outside its block table");
  for (const Chunk& chunk : batch.chunks) {
    const int first_seen = cache.window ? std::max(0, chunk.first_position + 1 - cache.window) : 0;
    check(chunk.table_start, first_seen, chunk.first_position + chunk.tokens, "a chunk is outside its block table");
  }
}

void check_images(const Batch& batch) {
  const ImageInputs& images = batch.images;
  const size_t tokens = batch.token_ids.size();
  int previous = -1;
  for (int32_t row : images.rows)
    require(std::exchange(previous, row) < row && size_t(row) < tokens, "no such image row");
  require(images.coordinates.empty() || images.coordinates.size() == kAxes * tokens,
          "the coordinates do not match the tokens");
  if (images.lookahead.empty()) return;
  require(images.lookahead.size() == tokens, "the lookahead does not match the tokens");
  const int32_t* ahead = images.lookahead.data();
  for (const Chunk& chunk : batch.chunks)
    for (int left = chunk.tokens - 1; left >= 0; left--, ahead++)
      require(*ahead >= 0 && *ahead <= left && (left == 0 || *ahead - 1 <= ahead[1]), "a token looks too far ahead");
}

}  // namespace

Program::Program(const Kernels& kernels, ThreadPool& pool, std::vector<const KvCache*> caches, std::vector<Op*> ops,
                 const Buffer& output)
    : step_{kernels, pool},
      caches_(std::move(caches)),
      ops_(std::move(ops)),
      output_(output),
      traces_(ops_.size() + 1) {
  step_.per_thread.resize(pool.size());
  for (int thread = 0; thread < pool.size(); thread++) samplers_.emplace_back(kernels, output.width());
}

void Program::run(const Batch& batch, const SamplingMetadata& sampling, const Results& results) {
  replay(batch, [&] {
    if (output_.width() > 0) sample_rows(step_.pool, samplers_, output_, sampling, results);
  });
}

void Program::encode(const Batch& batch, std::span<float> rows) {
  replay(batch, [&] {
    if (rows.empty()) return;
    const size_t width = output_.width();
    require(rows.size() == output_.rows() * width, "the result does not match the output rows");
    step_.for_each_row(output_.rows(), [&](int row) { std::copy_n(output_.row(row), width, &rows[row * width]); });
  });
}

void Program::replay(const Batch& batch, const std::function<void()>& deliver) {
  auto reservation = step_.pool.reserve();
  step_.reservation = &reservation;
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
  deliver();
  traces_.back() = {lap()};
}

// Checks every index once, so that the ops need not.
void Program::begin_step(const Batch& batch) {
  step_.batch = batch;
  step_.number++;
  step_.weight_bytes_read = 0;
  step_.positions.clear();
  for (const Chunk& chunk : batch.chunks) {
    require(
        chunk.first_position >= 0 && chunk.tokens > 0 && int64_t{chunk.first_position} + chunk.tokens <= kMaxPositions,
        "a chunk is empty or its positions are out of range");
    require(step_.positions.size() + chunk.tokens <= batch.token_ids.size(), "the chunks do not add up to the tokens");
    for (int i = 0; i < chunk.tokens; i++) step_.positions.push_back(chunk.first_position + i);
  }
  require(step_.positions.size() == batch.token_ids.size(), "the chunks do not add up to the tokens");
  require(batch.token_types.empty() || batch.token_types.size() == batch.token_ids.size(),
          "the token types do not match the tokens");
  for (int32_t row : batch.output_rows) require(row >= 0 && row < std::ssize(batch.token_ids), "no such output row");
  check_images(batch);
  for (const KvCache* cache : caches_) check_blocks(batch, *cache);
  step_.table_starts.clear();
  if (caches_.empty()) return;
  for (const Chunk& chunk : batch.chunks)
    step_.table_starts.insert(step_.table_starts.end(), chunk.tokens, chunk.table_start);
}

size_t Program::scratch_bytes() const {
  size_t bytes = step_.shared.bytes();
  for (const Scratch& scratch : step_.per_thread) bytes += scratch.bytes();
  return bytes;
}

}  // namespace tokenmill
