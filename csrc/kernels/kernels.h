// The functions that are compiled once per instruction set. Each runs on one thread and allocates nothing;
// runtime/ cuts the work into tasks.
//
// One rule holds for all of them: the arithmetic behind an output element, and its order, never depend on which other
// elements are computed in the same call. That is why batching, chunking and threads cannot change a result.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/kv_layout.h"
#include "weights/format.h"

namespace tokenmill {

// This many panels are multiplied together, each as its own stream from memory. 1 or 4 gain nothing on Zen 4.
constexpr int kStripPanels = 2;
constexpr int kStripRows = kStripPanels * kPanelRows;
constexpr int kSpanTokens = 256;   // attention is split at multiples of this position
constexpr int kMaxHeadDim = 576;   // Latent attention has one head of 512 + 64.
constexpr int kStateColumns = 32;  // A recurrent state is cut into tiles this wide, so that one stays in L1.

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid, kClampedSwiglu };

// 32 columns of one token's input to a product with quantised weights.
struct InputBlock {
  int8_t codes[kBlockColumns];
  float scale;
  float sums[2];  // per group of columns: the sum of the inputs, times InputFormat::sum_factor
};

// How a weight format wants its input. Matrices that agree share the conversion.
struct InputFormat {
  bool is_float;
  bool limit_pairs;  // neighbours add up to at most 128, so that wide codes cannot saturate 16-bit pair sums
  int group;
  float sum_factor;  // what moves the codes' zero to 0, or 1 where the sum meets a base

  constexpr int block_bytes() const { return is_float ? kBlockColumns * sizeof(float) : sizeof(InputBlock); }
  bool operator==(const InputFormat&) const = default;
};

struct Strip {
  const uint8_t* weights;    // the first of `panels` consecutive panels
  const uint32_t* codebook;  // null unless the weights' format has one
  int panels;
  int blocks;
  const uint8_t* input;  // [block][token], in the weights' InputFormat
  int tokens;
  float* sums;  // [token][kStripRows]
};

struct FormatKernels {
  InputFormat input;
  void (*multiply)(const Strip& strip);
  void (*read_row)(const uint8_t* panel, const uint32_t* codebook, int row, int columns, float* out);
};

// What follows a product, in this order.
struct Finish {
  Activation activation;
  float scale = 1;
  float soft_cap = 0;  // 0: none
};

// A strip's sums on their way to the output. Each pointer starts at the strip's first row and first token.
struct StripResult {
  const float *sums, *bias;   // [token][kStripRows], and [width] or null
  const float *up, *up_bias;  // likewise: what the activated sums are multiplied by, or null
  int tokens, width;
  const float* residual;  // [token][stride], or null
  float* out;
  int stride;
};

// The keys and values of one head of one sequence.
struct CachedHead {
  KvLayout layout;
  uint8_t* memory;  // this head's part of block 0
  size_t block_stride;
  const int32_t* blocks;  // null if they are 0, 1, 2 and so on

  constexpr uint8_t* block(int index) const { return memory + (blocks ? blocks[index] : index) * block_stride; }
};

struct KeyRange {
  int first, end;

  constexpr int first_span() const { return first / kSpanTokens; }
  constexpr int end_span() const { return ceil_div(end, kSpanTokens); }
  constexpr bool touches(int span) const { return first_span() <= span && span < end_span(); }
};

// A table of biases by distance repeats each of its ends this often, so that a vector can be loaded from anywhere.
constexpr int kBiasPadding = 16;

struct QueryRow {
  int position;
  KeyRange seen;
  float slope;                 // of ALiBi, or 0
  const float* distance_bias;  // the entry for a distance of 0, or null
  float code_scale;            // of its codes, if the cache holds integers
};

// The keys that a thread will read next, for it to fetch while it computes.
struct UpcomingKeys {
  CachedHead head;
  KeyRange keys;  // up to a span's length of them count
};

// Queries of one sequence that share a KV head.
struct QueryTile {
  const float* queries;  // [count][head_dim], scaled
  const int16_t* codes;  // [count][padded_dim]: the same queries, rounded, if the cache holds integers
  const QueryRow* rows;  // [count]; neither end of their ranges ever falls
  int count;
  float soft_cap;  // 0: none
  int bias_reach;  // distances are clamped to this
  CachedHead head;
};

// A row's attention over some positions is kept as [padded_dim] weighted values, the highest score, and the weights'
// sum.
constexpr int partial_floats(const KvLayout& layout) { return layout.padded_dim() + 16; }

// One token's change to a tile S of [rows][kStateColumns]: S = S * factor + key * update'.
struct StateUpdate {
  int rows;
  float factor;
  const float *key, *update;
};

struct Multiplied {
  int64_t products;
  int32_t checksum;  // gives the work a result
};

// Float rows are padded to a multiple of 32, and kernels may read and write the padding.
struct Kernels {
  const char* name;
  FormatKernels formats[kNumFormats];

  void (*convert_input)(const InputFormat& format, const float* row, int columns, uint8_t* out, size_t block_stride);
  void (*finish_strip)(const Finish& finish, const StripResult& result);
  void (*add)(const float* left, const float* right, int count, float* out);
  void (*normalize)(const float* row, int count, bool subtract_mean, float epsilon, const float* gain,
                    const float* bias, float* out);

  void (*store_kv)(const KvLayout& layout, const float* key, const float* value, int slot, uint8_t* head);
  // Writes padded_dim codes, and gives their scale.
  float (*round_query)(const float* query, int head_dim, int16_t* codes);
  // Writes [rows][partial_floats]; a row that sees nothing of the span is left alone.
  void (*attend_span)(const QueryTile& tile, int span, const UpcomingKeys& upcoming, float* partials);
  void (*merge_partial)(const KvLayout& layout, const float* later, float* total);

  // out = the sum over the taps of inputs[tap] * kernel[tap], where the kernel is [taps][count] and count is padded.
  void (*convolve)(const float* const* inputs, const float* kernel, int taps, int count, float* out);
  // out = S' * key, for a tile S of [rows][kStateColumns].
  void (*recall_state)(const float* tile, int rows, const float* key, float* out);
  // Writes the changed tile, which may be the same, and then out = S' * query.
  void (*update_state)(const float* tile, const StateUpdate& update, const float* query, float* changed, float* out);

  // NaN if any value is not finite. These two read no padding.
  float (*finite_max)(const float* values, int count);
  // out = exp((values - shift) * factor); gives their sum.
  float (*exponentiate)(const float* values, int count, float shift, float factor, float* out);

  void (*dot_rows)(const int8_t* codes, size_t rows, size_t width, const int16_t* query, float* products);

  // For loading; these read and write no padding. A tile is [kBlockColumns][kPanelRows].
  void (*widen)(Codes type, const uint8_t* stored, int count, float* out);
  void (*narrow)(Codes type, const float* values, int count, uint8_t* out);
  void (*transpose_block)(const float* rows, int stride, float* tile);
  void (*quantize_block)(const Format& format, const float* tile, const float* importance, LooseBlock& out);

  // Reads memory as fast as one thread can, to measure that limit. Prefetching helps on some processors and hinders on
  // others.
  uint32_t (*checksum)(const uint8_t* bytes, size_t count, bool prefetch);
  // Likewise for int8 multiply-adds, on kBlockColumns inputs.
  Multiplied (*multiply_bytes)(const int8_t* inputs, int rounds);
};

// Gives those whose instructions this processor has, the fastest first.
std::vector<const Kernels*> present_kernels();
// These two take any set of this build. The caller must know that its instructions can run.
const Kernels& find_kernels(std::string_view name);
bool passes_self_test(std::string_view name);

}  // namespace tokenmill
