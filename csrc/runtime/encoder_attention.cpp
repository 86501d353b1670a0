#include "runtime/encoder_attention.h"

namespace tokenmill {
namespace {

// A head is a few cache lines of every row, a pattern that the processor does not foresee.
void prefetch_head(const Buffer& buffer, int token, int head, int width) {
  constexpr int kLineFloats = 16;
  for (int i = 0; i < width; i += kLineFloats) __builtin_prefetch(buffer.row(token) + head * width + i, 0, 2);
}

}  // namespace

EncoderAttention::EncoderAttention(const Buffer& query, const Buffer& key, const Buffer& value, int kv_heads,
                                   const Scoring& scoring, Buffer& output)
    : key_(key),
      value_(value),
      kv_heads_(kv_heads),
      layout_{KvType::kF32, kv_heads > 0 ? key.width() / kv_heads : 0},
      heads_(query, layout_, kv_heads, false, scoring, output) {
  require(key.width() == kv_heads * layout_.head_dim && value.width() == key.width(), "attention's widths differ");
}

const Buffer& EncoderAttention::run(Step& step) {
  require_row_per_token(key_, step);
  require_row_per_token(value_, step);
  int longest = 0;
  for (const Chunk& chunk : step.batch.chunks) {
    require(chunk.first_position == 0, "an encoder takes only whole sequences");
    longest = std::max(longest, chunk.tokens);
  }
  heads_.prepare(step, size_t(ceil_div(longest, kBlockTokens)) * layout_.head_bytes());
  plan_parts(step);
  // A sequence's heads are neighbours in memory, so they are neighbouring tasks too.
  step.pool.for_each(parts_.size() * kv_heads_,
                     [&](int task, int thread) { attend(step, parts_[task / kv_heads_], task % kv_heads_, thread); });
  return heads_.output();
}

// Every part lays out its sequence's keys anew, so a sequence is cut only where threads would otherwise be idle.
void EncoderAttention::plan_parts(const Step& step) {
  const int wanted_parts = ceil_div(kTasksPerThread * step.pool.size(), kv_heads_);
  const int part_tokens = round_up(ceil_div(key_.rows(), wanted_parts), heads_.tile_tokens());
  parts_.clear();
  int start = 0;
  for (const Chunk& chunk : step.batch.chunks) {
    for (int done = 0; done < chunk.tokens; done += part_tokens)
      parts_.push_back({start, chunk.tokens, start + done, start + std::min(chunk.tokens, done + part_tokens)});
    start += chunk.tokens;
  }
}

void EncoderAttention::attend(const Step& step, const Part& part, int kv_head, int thread) const {
  const CachedHead head{layout_, heads_.extra_scratch(step, thread), size_t(layout_.head_bytes()), nullptr};
  const int query_width = heads_.query().width() / kv_heads_;
  for (int token = part.sequence_start; token < part.sequence_start + part.sequence_tokens; token++) {
    store_head(step, key_, value_, heads_.rotary(), token, kv_head, head);
    if (kv_head + 1 == kv_heads_) continue;
    // For the next task, which this thread will most likely take too.
    prefetch_head(key_, token, kv_head + 1, layout_.head_dim);
    prefetch_head(value_, token, kv_head + 1, layout_.head_dim);
    if (token < part.first_token || token >= part.end_token) continue;
    prefetch_head(heads_.query(), token, kv_head + 1, query_width);
    prefetch_head(heads_.output(), token, kv_head + 1, query_width);
  }
  for (int token = part.first_token; token < part.end_token; token += heads_.tile_tokens()) {
    const int tokens = std::min(heads_.tile_tokens(), part.end_token - token);
    const Tile tile{token, tokens, kv_head, part.sequence_tokens, head};
    heads_.attend(step, tile, tile, thread);
  }
}

}  // namespace tokenmill
