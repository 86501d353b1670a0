// Multiplies one input by one or more matrices, with what follows them fused in (kernels/finish.h).
#pragma once

#include "runtime/op.h"
#include "weights/matrix.h"

namespace tokenmill {

class Product {
 public:
  // Gated, there are two matrices and one output; otherwise each matrix has its own. Biases may be empty.
  Product(const Buffer& input, const std::vector<const Matrix*>& matrices,
          const std::vector<std::span<const float>>& biases, Finish finish, bool gated, const Buffer* residual,
          const std::vector<Buffer*>& outputs);

  // Sets this step's output rows, of which there is at least one. Row r comes from the input's row `sources[r]`, or r
  // if there is no such map.
  void assign(int first_row, int rows, const int32_t* sources = nullptr);

  // Runs them as one set of tasks. Their rows must follow each other from 0 on, and the outputs be sized for them.
  static void run(Step& step, std::span<Product* const> products);

 private:
  struct Projection {
    const Matrix& matrix;
    PaddedVector bias;
    int converted;  // index into converted_
  };
  // The input is converted once for each format, into [token tile][block][token of the tile].
  struct Converted {
    InputFormat format;
    uint8_t* data;
  };
  // A piece is a strip of rows of one output.
  struct Piece {
    int output;
    int first_panel;
  };
  struct TokenTile {
    int first, count;
  };

  int tasks() const { return ceil_div(rows_, tile_tokens_) * pieces_.size(); }
  size_t converted_bytes(const Converted& converted) const;
  const float* input_row(int row) const;
  TokenTile token_tile(int index) const;
  uint8_t* tile_data(const Converted& converted, TokenTile tile) const;
  void convert_row(const Kernels& kernels, int row) const;
  const float* project(const Projection& projection, int first_panel, TokenTile tile, float* sums) const;
  void compute(const Kernels& kernels, int task) const;

  const Buffer& input_;
  std::vector<Projection> projections_;
  Finish finish_;
  bool gated_;
  const Buffer* residual_;
  std::vector<Buffer*> outputs_;
  std::vector<Converted> converted_;
  std::vector<Piece> pieces_;
  int blocks_;
  size_t weight_bytes_ = 0;

  // These change with each step.
  int first_row_ = 0, rows_ = 0, tile_tokens_ = 0, first_task_ = 0;
  const int32_t* sources_ = nullptr;
};

}  // namespace tokenmill
