// A weight matrix lies in one of the packed formats, and is filled a slice of rows at a time.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace tokenmill {

// An outlier is what a weight too large for its block's range still lacks after quantisation.
struct Outlier {
  uint16_t column;
  uint16_t half;
};

// These are rows of a matrix's own format as a file stores them, [rows][blocks][block_bytes].
struct StoredBlocks {
  const uint8_t* data;
  int rows, blocks, block_bytes;
};

class Matrix {
 public:
  static size_t packed_bytes(std::string_view format, int rows, int columns);

  // `memory` holds packed_bytes(). `codebook` has a word for each index, as kernels/unpack.h reads it, and is empty if
  // the format has none. Both must outlive the matrix.
  Matrix(const Kernels& kernels, std::string_view format, int rows, int columns, std::span<uint8_t> memory,
         std::span<const uint32_t> codebook);

  // Both pack whole panels from `first_row` on, and calls for different rows may run at once. When floats are
  // quantised, `importance` (one per column, or empty) weights the error, and `delta_ratio` of them become outliers.
  void load_floats(int first_row, std::span<const uint8_t> stored, std::string_view stored_type,
                   std::span<const float> importance, double delta_ratio);
  void load_blocks(int first_row, const StoredBlocks& stored);

  void read_row(int row, float* out) const;

  // sums[r] += the outliers of row r of the panel, times `input`.
  void add_outliers(int panel, const float* input, float* sums) const;
  bool has_outliers() const { return !outliers_[0].entries.empty(); }
  size_t outlier_bytes() const;
  // Outliers lie outside the matrix's memory, so a copy of that needs them too. Loading gives the bytes that it used.
  std::vector<uint32_t> save_outliers() const;
  size_t load_outliers(std::span<const uint8_t> saved);

  const Format& format() const { return kFormats[format_]; }
  const FormatKernels& kernels() const { return kernels_.formats[format_]; }
  const uint32_t* codebook() const { return codebook_; }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int panels() const { return ceil_div(rows_, kPanelRows); }
  int blocks() const { return ceil_div(columns_, kBlockColumns); }
  uint8_t* panel(int index) const { return data_ + index * format().panel_bytes(blocks()); }

 private:
  struct PanelOutliers {
    std::vector<Outlier> entries;
    std::vector<uint32_t> row_starts;  // [kPanelRows + 1]
  };

  void require_whole_panels(int first_row, int count) const;
  void repack_panel(int index, const StoredBlocks& stored, int first_row);
  void encode_panel(int index, const float* values, const float* importance);
  void encode_panel_with_outliers(int index, const float* values, const float* importance, size_t count);

  const Kernels& kernels_;
  int format_, rows_, columns_;
  uint8_t* data_;
  const uint32_t* codebook_;
  std::vector<PanelOutliers> outliers_;
};

}  // namespace tokenmill
