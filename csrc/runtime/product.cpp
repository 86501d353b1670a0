#include "runtime/product.h"

#include <utility>

namespace tokenmill {
namespace {

// A tile's sums should stay in L1 and its input in L2, while each unpacked block serves as many tokens as possible.
constexpr int kMaxTileTokens = 64;
constexpr int kMinTileTokens = 16;
constexpr int kTileInputBytes = 256 << 10;

}  // namespace

Product::Product(const Buffer& input, const std::vector<const Matrix*>& matrices,
                 const std::vector<std::span<const float>>& biases, Finish finish, bool gated, const Buffer* residual,
                 const std::vector<Buffer*>& outputs)
    : input_(input),
      finish_(finish),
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
    weight_bytes_ += matrix.panels() * matrix.format().panel_bytes(blocks_);
  }
  for (int output = 0; output < std::ssize(outputs); output++)
    for (int panel = 0; panel < matrices[output]->panels(); panel += kStripPanels) pieces_.push_back({output, panel});
}

void Product::assign(int first_row, int rows, const int32_t* sources) {
  first_row_ = first_row;
  rows_ = rows;
  sources_ = sources;
  const int token_bytes = blocks_ * converted_[0].format.block_bytes();
  tile_tokens_ =
      ceil_div(rows, ceil_div(rows, std::clamp(kTileInputBytes / token_bytes, kMinTileTokens, kMaxTileTokens)));
}

void Product::run(Step& step, std::span<Product* const> products) {
  size_t bytes = 0;
  int rows = 0, tasks = 0;
  for (Product* product : products) {
    for (const Converted& converted : product->converted_) bytes += product->converted_bytes(converted);
    product->first_task_ = tasks;
    tasks += product->tasks();
    rows += product->rows_;
    step.weight_bytes_read += product->weight_bytes_;
  }
  uint8_t* next = step.shared.reserve<uint8_t>(bytes);
  for (Product* product : products)
    for (Converted& converted : product->converted_)
      converted.data = std::exchange(next, next + product->converted_bytes(converted));

  const auto owner = [&](int Product::* first, int index) -> const Product& {
    return *std::partition_point(products.begin(), products.end(),
                                 [&](const Product* p) { return p->*first <= index; })[-1];
  };
  step.for_each_row(rows, [&](int row) {
    const Product& product = owner(&Product::first_row_, row);
    product.convert_row(step.kernels, row - product.first_row_);
  });
  step.pool.for_each(tasks, [&](int task, int) {
    const Product& product = owner(&Product::first_task_, task);
    product.compute(step.kernels, task - product.first_task_);
  });
}

size_t Product::converted_bytes(const Converted& converted) const {
  return size_t(rows_) * blocks_ * converted.format.block_bytes();
}

const float* Product::input_row(int row) const {
  return input_.row(sources_ ? sources_[first_row_ + row] : first_row_ + row);
}

Product::TokenTile Product::token_tile(int index) const {
  return {index * tile_tokens_, std::min(tile_tokens_, rows_ - index * tile_tokens_)};
}

uint8_t* Product::tile_data(const Converted& converted, TokenTile tile) const {
  return converted.data + size_t(tile.first) * blocks_ * converted.format.block_bytes();
}

void Product::convert_row(const Kernels& kernels, int row) const {
  const TokenTile tile = token_tile(row / tile_tokens_);
  for (const Converted& converted : converted_) {
    const int block_bytes = converted.format.block_bytes();
    uint8_t* first_block = tile_data(converted, tile) + (row - tile.first) * block_bytes;
    kernels.convert_input(converted.format, input_row(row), input_.width(), first_block, tile.count * block_bytes);
  }
}

// Fills `sums`, and gives the bias that they still lack, or null.
const float* Product::project(const Projection& projection, int first_panel, TokenTile tile, float* sums) const {
  const Matrix& matrix = projection.matrix;
  const int panels = std::min(kStripPanels, matrix.panels() - first_panel);
  const uint8_t* input = tile_data(converted_[projection.converted], tile);
  matrix.kernels().multiply({matrix.panel(first_panel), matrix.codebook(), panels, blocks_, input, tile.count, sums});
  if (matrix.has_outliers())
    for (int p = 0; p < panels; p++)
      for (int t = 0; t < tile.count; t++)
        matrix.add_outliers(first_panel + p, input_row(tile.first + t), sums + t * kStripRows + p * kPanelRows);
  const float* bias = projection.bias.data();
  return bias ? bias + first_panel * kPanelRows : nullptr;
}

void Product::compute(const Kernels& kernels, int task) const {
  const Piece piece = pieces_[task % pieces_.size()];
  const TokenTile tile = token_tile(task / pieces_.size());
  const Buffer& output = *outputs_[piece.output];
  const int row = first_row_ + tile.first, column = piece.first_panel * kPanelRows;
  alignas(64) float sums[kMaxTileTokens * kStripRows], up[kMaxTileTokens * kStripRows];
  const StripResult result{
      .sums = sums,
      .bias = project(projections_[piece.output], piece.first_panel, tile, sums),
      .up = gated_ ? up : nullptr,
      .up_bias = gated_ ? project(projections_[1], piece.first_panel, tile, up) : nullptr,
      .tokens = tile.count,
      .width = std::min(kStripRows, output.stride() - column),
      .residual = residual_ ? residual_->row(row) + column : nullptr,
      .out = output.row(row) + column,
      .stride = output.stride(),
  };
  kernels.finish_strip(finish_, result);
}

}  // namespace tokenmill
