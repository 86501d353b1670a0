#include "runtime/linear.h"

namespace tokenmill {
namespace {

// A tile's sums should stay in L1 and its input in L2, while each unpacked block serves as many tokens as possible.
constexpr int kMaxTileTokens = 64;
constexpr int kMinTileTokens = 16;
constexpr int kTileInputBytes = 256 << 10;

}  // namespace

Linear::Linear(const Buffer& input, const std::vector<const Matrix*>& matrices,
               const std::vector<std::span<const float>>& biases, Activation activation, bool gated,
               const Buffer* residual, const std::vector<Buffer*>& outputs)
    : input_(input),
      activation_(activation),
      gated_(gated),
      residual_(residual),
      outputs_(outputs),
      blocks_(ceil_div(input.width(), kBlockColumns)) {
  require(!outputs.empty() && biases.size() == matrices.size() &&
              (gated ? matrices.size() == 2 && outputs.size() == 1 : matrices.size() == outputs.size()),
          "a product's matrices, biases and outputs do not pair up");
  for (size_t i = 0; i < matrices.size(); i++) {
    const Matrix& matrix = *matrices[i];
    require(matrix.columns() == input.width() && matrix.rows() == outputs[gated ? 0 : i]->width() &&
                (biases[i].empty() || std::ssize(biases[i]) == matrix.rows()) &&
                (!residual || residual->width() == matrix.rows()),
            "a product's widths differ");
    int index = 0;
    while (index < std::ssize(converted_) && converted_[index].format != matrix.kernels().input) index++;
    if (index == std::ssize(converted_)) converted_.push_back({matrix.kernels().input, nullptr});
    projections_.push_back({matrix, PaddedVector(biases[i]), index});
  }
  for (int output = 0; output < std::ssize(outputs); output++)
    for (int panel = 0; panel < matrices[output]->panels(); panel += kStripPanels) pieces_.push_back({output, panel});
}

const Buffer& Linear::run(Step& step) {
  const int tokens = input_.rows(), pieces = pieces_.size();
  for (Buffer* output : outputs_) output->resize(tokens);
  if (tokens == 0) return *outputs_[0];

  const int token_bytes = blocks_ * converted_[0].format.block_bytes();
  tile_tokens_ =
      ceil_div(tokens, ceil_div(tokens, std::clamp(kTileInputBytes / token_bytes, kMinTileTokens, kMaxTileTokens)));
  convert_input(step);
  step.pool.for_each(ceil_div(tokens, tile_tokens_) * pieces, [&](int index, int) {
    compute(step.kernels, pieces_[index % pieces], token_tile(index / pieces));
  });
  return *outputs_[0];
}

Linear::TokenTile Linear::token_tile(int index) const {
  return {index * tile_tokens_, std::min(tile_tokens_, input_.rows() - index * tile_tokens_)};
}

uint8_t* Linear::tile_data(const Converted& converted, TokenTile tile) const {
  return converted.data + size_t(tile.first) * blocks_ * converted.format.block_bytes();
}

void Linear::convert_input(Step& step) {
  const size_t count = size_t(input_.rows()) * blocks_;
  size_t bytes = 0;
  for (const Converted& converted : converted_) bytes += count * converted.format.block_bytes();
  uint8_t* next = step.shared.reserve<uint8_t>(bytes);
  for (Converted& converted : converted_) {
    converted.data = next;
    next += count * converted.format.block_bytes();
  }
  step.for_each_row(input_.rows(), [&](int row) {
    const TokenTile tile = token_tile(row / tile_tokens_);
    for (const Converted& converted : converted_) {
      const int block_bytes = converted.format.block_bytes();
      uint8_t* first_block = tile_data(converted, tile) + (row - tile.first) * block_bytes;
      step.kernels.convert_input(converted.format, input_.row(row), input_.width(), first_block,
                                 tile.count * block_bytes);
    }
  });
}

void Linear::project(const Kernels& kernels, const Projection& projection, int first_panel, TokenTile tile,
                     float* sums) const {
  const Matrix& matrix = projection.matrix;
  const int panels = std::min(kStripPanels, matrix.panels() - first_panel);
  const uint8_t* input = tile_data(converted_[projection.converted], tile);
  matrix.kernels().multiply({matrix.panel(first_panel), panels, blocks_, input, tile.count, sums});
  if (matrix.has_outliers())
    for (int p = 0; p < panels; p++)
      for (int t = 0; t < tile.count; t++)
        matrix.add_outliers(first_panel + p, input_.row(tile.first + t), sums + t * kStripRows + p * kPanelRows);
  if (const float* bias = projection.bias.data())
    for (float* row = sums; row < sums + tile.count * kStripRows; row += kStripRows)
      kernels.add(row, bias + first_panel * kPanelRows, panels * kPanelRows, row);
}

void Linear::compute(const Kernels& kernels, Piece piece, TokenTile tile) const {
  alignas(64) float sums[kMaxTileTokens * kStripRows], up[kMaxTileTokens * kStripRows];
  const int count = tile.count * kStripRows;
  project(kernels, projections_[piece.output], piece.first_panel, tile, sums);
  kernels.activate(activation_, sums, count);
  if (gated_) {
    project(kernels, projections_[1], piece.first_panel, tile, up);
    kernels.multiply(sums, up, count, sums);
  }

  const Buffer& output = *outputs_[piece.output];
  const int first = piece.first_panel * kPanelRows, width = std::min(kStripRows, output.stride() - first);
  for (int t = 0; t < tile.count; t++) {
    float* out = output.row(tile.first + t) + first;
    if (residual_) {
      kernels.add(sums + t * kStripRows, residual_->row(tile.first + t) + first, width, out);
    } else {
      std::copy_n(sums + t * kStripRows, width, out);
    }
  }
}

}  // namespace tokenmill
