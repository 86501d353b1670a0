#include "runtime/attention_heads.h"

#include <cmath>

namespace tokenmill {
namespace {

constexpr int kTileRows = 96;  // enough rows to pay for bringing a span's keys and values into L2
constexpr int kCacheLine = 64;

std::vector<float> pad_ends(std::span<const float> table) {
  std::vector<float> padded(table.size() + 2 * kBiasPadding, table.back());
  std::copy(table.begin(), table.end(), std::fill_n(padded.begin(), kBiasPadding, table.front()));
  return padded;
}

}  // namespace

void store_head(const Step& step, const Buffer& key, const Buffer& value, const Rotary* rotary, int token, int kv_head,
                const CachedHead& head) {
  const int head_dim = head.layout.head_dim, position = step.positions[token];
  const float* stored_key = key.row(token) + kv_head * head_dim;
  float rotated[kMaxHeadDim];
  if (rotary) {
    std::copy_n(stored_key, head_dim, rotated);
    rotary->rotate(token, rotated);
    stored_key = rotated;
  }
  step.kernels.store_kv(head.layout, stored_key, value.row(token) + kv_head * head_dim, position % kBlockTokens,
                        head.block(position / kBlockTokens));
}

AttentionHeads::AttentionHeads(const Buffer& query, KvLayout layout, int kv_heads, bool causal, const Scoring& scoring,
                               Buffer& output)
    : query_(query),
      output_(output),
      layout_(layout),
      causal_(causal),
      looks_ahead_(scoring.looks_ahead),
      scale_(scoring.scale),
      soft_cap_(scoring.soft_cap),
      growth_rate_(scoring.growth_rate),
      growth_period_(std::max(1, scoring.growth_period)),
      rotary_(scoring.rotary),
      window_(scoring.window > 0 ? std::min(scoring.window, kMaxPositions) : kMaxPositions),
      slopes_(scoring.slopes),
      sinks_(scoring.sinks) {
  const int head_dim = layout.head_dim;
  require(head_dim > 0 && head_dim <= kMaxHeadDim && (!rotary_ || rotary_->dimensions() <= head_dim),
          "the head size is not supported");
  const int heads = query.width() / head_dim;
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && query.width() == heads * head_dim &&
              output.width() == query.width(),
          "attention's widths differ");
  group_ = heads / kv_heads;
  tile_tokens_ = std::max(1, kTileRows / group_);

  if (slopes_.empty()) slopes_.resize(heads);
  const std::span<const float> biases = scoring.distance_bias;
  const size_t distances = biases.size() / heads;
  require(std::ssize(slopes_) == heads && (biases.empty() || (biases.size() == distances * heads && distances % 2)),
          "attention's biases do not match its heads");
  require(sinks_.empty() || std::ssize(sinks_) == heads, "attention's sinks do not match its heads");
  bias_reach_ = distances / 2;
  for (size_t first = 0; first < biases.size(); first += distances)
    distance_bias_.push_back(pad_ends(biases.subspan(first, distances)));
}

void AttentionHeads::prepare(Step& step, size_t extra_bytes) const {
  require_row_per_token(query_, step);
  output_.resize(query_.rows());
  if (rotary_) rotary_->prepare(step);
  for (Scratch& scratch : step.per_thread) scratch.reserve<uint8_t>(room_bytes() + extra_bytes);
}

size_t AttentionHeads::room_bytes() const {
  const int row_bytes = 2 * partial_floats(layout_) * sizeof(float) +
                        layout_.padded_dim() * (sizeof(float) + sizeof(int16_t)) + sizeof(QueryRow);
  return round_up(tile_tokens_ * group_ * row_bytes, kCacheLine);
}

AttentionHeads::Room AttentionHeads::room(const Step& step, int thread) const {
  float* total = step.per_thread[thread].data<float>();
  float *latest = total + partials_size(tile_tokens_), *queries = latest + partials_size(tile_tokens_);
  const int elements = tile_tokens_ * group_ * layout_.padded_dim();
  int16_t* codes = reinterpret_cast<int16_t*>(queries + elements);
  return {reinterpret_cast<QueryRow*>(codes + elements), total, latest, queries, codes};
}

uint8_t* AttentionHeads::extra_scratch(const Step& step, int thread) const {
  return step.per_thread[thread].data<uint8_t>() + room_bytes();
}

float AttentionHeads::scale_at(int position) const {
  return growth_rate_ == 0 ? scale_ : scale_ * (1 + growth_rate_ * std::log(1.0f + position / growth_period_));
}

KeyRange AttentionHeads::seen_from(const Step& step, int token, int keys) const {
  const std::span<const int32_t> lookahead = step.batch.images.lookahead;
  const int position = step.positions[token];
  const int ahead = !causal_ ? window_ : looks_ahead_ && !lookahead.empty() ? lookahead[token] : 0;
  return {std::max(0, position + 1 - window_), std::min(keys, position + std::min(ahead + 1, window_))};
}

KeyRange AttentionHeads::seen_by(const Step& step, const Tile& tile) const {
  const int last_token = tile.first_token + tile.tokens - 1;
  return {seen_from(step, tile.first_token, tile.keys).first, seen_from(step, last_token, tile.keys).end};
}

void AttentionHeads::attend(const Step& step, const Tile& tile, const Tile& next, int thread) const {
  const Room own = room(step, thread);
  const QueryTile queries = gather_queries(step, tile, own);
  const KeyRange seen = seen_by(step, tile);
  step.kernels.attend_span(queries, seen.first_span(), keys_after(step, tile, next, seen.first_span()), own.total);
  for (int span = seen.first_span() + 1; span < seen.end_span(); span++) {
    step.kernels.attend_span(queries, span, keys_after(step, tile, next, span), own.latest);
    merge(step, tile, span, own.latest, own.total);
  }
  write_output(tile, own.total);
}

void AttentionHeads::attend_span(const Step& step, const Tile& tile, int span, const UpcomingKeys& upcoming, int thread,
                                 float* partials) const {
  step.kernels.attend_span(gather_queries(step, tile, room(step, thread)), span, upcoming, partials);
}

UpcomingKeys AttentionHeads::keys_of(const Step& step, const Tile& tile, int span) const {
  const KeyRange seen = seen_by(step, tile);
  return {tile.head, {std::max(seen.first, span * kSpanTokens), seen.end}};
}

void AttentionHeads::merge_spans(const Step& step, const Tile& tile, float* partials, size_t span_stride) const {
  const KeyRange seen = seen_by(step, tile);
  for (int i = 1; i < seen.end_span() - seen.first_span(); i++)
    merge(step, tile, seen.first_span() + i, partials + i * span_stride, partials);
  write_output(tile, partials);
}

UpcomingKeys AttentionHeads::keys_after(const Step& step, const Tile& tile, const Tile& next, int span) const {
  const KeyRange seen = seen_by(step, tile);
  if (span + 1 < seen.end_span()) return {tile.head, {(span + 1) * kSpanTokens, seen.end}};
  return {next.head, seen_by(step, next)};
}

QueryTile AttentionHeads::gather_queries(const Step& step, const Tile& tile, const Room& room) const {
  const int head_dim = layout_.head_dim;
  int row = 0;
  for (int token = tile.first_token; token < tile.first_token + tile.tokens; token++)
    for (int head = tile.kv_head * group_; head < (tile.kv_head + 1) * group_; head++, row++) {
      const float scale = scale_at(step.positions[token]);
      const float* from = query_.row(token) + head * head_dim;
      float* query = room.queries + row * head_dim;
      for (int i = 0; i < head_dim; i++) query[i] = from[i] * scale;
      if (rotary_) rotary_->rotate(token, query);
      const int position = step.positions[token];
      const float* bias = distance_bias_.empty() ? nullptr : &distance_bias_[head][kBiasPadding + bias_reach_];
      int16_t* codes = room.codes + row * layout_.padded_dim();
      const float code_scale = layout_.is_integer() ? step.kernels.round_query(query, head_dim, codes) : 0;
      room.rows[row] = {position, seen_from(step, token, tile.keys), slopes_[head], bias, code_scale};
    }
  return {room.queries, room.codes, room.rows, row, soft_cap_, bias_reach_, tile.head};
}

// A row's total starts with the first span that it sees itself, whichever its tile saw first.
void AttentionHeads::merge(const Step& step, const Tile& tile, int span, const float* partials, float* total) const {
  const int stride = partial_floats(layout_);
  for (int token = tile.first_token; token < tile.first_token + tile.tokens; token++) {
    const KeyRange seen = seen_from(step, token, tile.keys);
    for (int head = 0; head < group_; head++, partials += stride, total += stride) {
      if (span == seen.first_span()) {
        std::copy_n(partials, stride, total);
      } else if (seen.touches(span)) {
        step.kernels.merge_partial(layout_, partials, total);
      }
    }
  }
}

void AttentionHeads::write_output(const Tile& tile, const float* total) const {
  const int head_dim = layout_.head_dim;
  for (int token = tile.first_token; token < tile.first_token + tile.tokens; token++) {
    float* out = output_.row(token) + tile.kv_head * group_ * head_dim;
    for (int head = 0; head < group_; head++, out += head_dim, total += partial_floats(layout_)) {
      const float highest = total[layout_.padded_dim()], sum = total[layout_.padded_dim() + 1];
      const float inverse = 1 / (sinks_.empty() ? sum : sum + std::exp(sinks_[tile.kv_head * group_ + head] - highest));
      for (int i = 0; i < head_dim; i++) out[i] = total[i] * inverse;
    }
  }
}

}  // namespace tokenmill
