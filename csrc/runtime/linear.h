// Products of one input with one or more matrices, with what follows them fused in: bias, activation, gate, residual.
#pragma once

#include "runtime/op.h"
#include "weights/matrix.h"

namespace tokenmill {

class Linear : public Op {
 public:
  // Gated, there are two matrices and one output; otherwise each matrix has its own. Biases may be empty.
  Linear(const Buffer& input, const std::vector<const Matrix*>& matrices,
         const std::vector<std::span<const float>>& biases, Activation activation, bool gated, const Buffer* residual,
         const std::vector<Buffer*>& outputs);
  const Buffer& run(Step& step) override;

 private:
  struct Projection {
    const Matrix& matrix;
    PaddedVector bias;
    int converted;  // index into converted_
  };
  // The input in one format: [token tile][block][token of the tile].
  struct Converted {
    InputFormat format;
    uint8_t* data;
  };
  // A strip of rows of one output.
  struct Piece {
    int output;
    int first_panel;
  };
  struct TokenTile {
    int first, count;
  };

  TokenTile token_tile(int index) const;
  uint8_t* tile_data(const Converted& converted, TokenTile tile) const;
  void convert_input(Step& step);
  void project(const Kernels& kernels, const Projection& projection, int first_panel, TokenTile tile,
               float* sums) const;
  void compute(const Kernels& kernels, Piece piece, TokenTile tile) const;

  const Buffer& input_;
  std::vector<Projection> projections_;
  Activation activation_;
  bool gated_;
  const Buffer* residual_;
  std::vector<Buffer*> outputs_;
  std::vector<Converted> converted_;
  std::vector<Piece> pieces_;
  int blocks_;
  int tile_tokens_ = 0;  // in this step
};

}  // namespace tokenmill
