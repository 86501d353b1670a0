// What an op is, and what it gets for one step. tokenmill/ops/graph.py says what each op computes.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/buffer.h"
#include "runtime/thread_pool.h"

namespace tokenmill {

constexpr int kMaxPositions = 1 << 30;  // a position plus a window must fit in an int

// Consecutive tokens of one sequence.
struct Chunk {
  int32_t first_position;
  int32_t tokens;
  int32_t table_start;  // where its blocks begin in the block table
};

// Where an encoder left the keys and values for one sequence's cross-attention.
struct Source {
  int32_t tokens;
  int32_t table_start;
};

// Where a sequence's recurrent state lies. Batch in tokenmill/ops/batch.py describes the fields.
struct StateSlot {
  int32_t block, settled, to_settle;
};

constexpr int32_t kNoBlock = -1;

// There is a row for each cache group, as Batch in tokenmill/ops/batch.py describes.
struct BlockTable {
  std::span<const int32_t> entries;
  size_t row_length;

  bool has_row(int group) const { return (group + 1) * row_length <= entries.size(); }
  std::span<const int32_t> row(int group) const { return entries.subspan(group * row_length, row_length); }
};

constexpr int kAxes = 3;  // of a token's coordinates

// As ImageInputs in tokenmill/ops/batch.py.
struct ImageInputs {
  std::span<const int32_t> rows;
  std::span<const float> features;
  std::span<const int32_t> coordinates, lookahead;
};

struct Batch {
  std::span<const int32_t> token_ids;
  std::span<const Chunk> chunks;
  BlockTable block_table;
  std::span<const int32_t> output_rows;
  std::span<const Source> sources{};       // per chunk, or empty
  std::span<const int32_t> token_types{};  // per token, or empty if all are 0
  std::span<const StateSlot> states{};     // per chunk, or empty
  ImageInputs images{};
};

struct Step {
  const Kernels& kernels;
  ThreadPool& pool;
  Batch batch{};
  std::unique_lock<std::mutex>* reservation = nullptr;  // of the pool
  uint64_t number = 0;
  size_t weight_bytes_read = 0;
  std::vector<int32_t> positions{};     // per token
  std::vector<int32_t> table_starts{};  // per token: its chunk's; empty in a program without a cache
  Scratch shared{};                     // for one op at a time
  std::vector<Scratch> per_thread{};

  // Calls task(row) for every row. A few rows are not worth waking another thread for.
  template <class Task>
  void for_each_row(int rows, const Task& task) {
    constexpr int kRowsPerTask = 8;
    pool.for_each(ceil_div(rows, kRowsPerTask), [&](int index, int) {
      for (int row = index * kRowsPerTask; row < std::min(rows, (index + 1) * kRowsPerTask); row++) task(row);
    });
  }
};

class Op {
 public:
  Op() = default;
  Op(const Op&) = delete;
  virtual ~Op() = default;
  // Sizes and fills the op's outputs, and gives the buffer that its trace shows.
  virtual const Buffer& run(Step& step) = 0;
};

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

inline void require_row_per_token(const Buffer& buffer, const Step& step) {
  require(buffer.rows() == std::ssize(step.positions), "this op needs a row for every token");
}

}  // namespace tokenmill
