#include "weights/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>

#include "weights/half.h"
#include "weights/pack.h"
#include "weights/stored_blocks.h"

namespace tokenmill {
namespace {

int find_format(std::string_view name) {
  for (int i = 0; i < kNumFormats; i++)
    if (name == kFormats[i].name) return i;
  throw std::invalid_argument("no weight format is called " + std::string(name));
}

}  // namespace

size_t Matrix::packed_bytes(std::string_view format, int rows, int columns) {
  if (rows < 1 || columns < 1) throw std::invalid_argument("a matrix needs rows and columns");
  return ceil_div(rows, kPanelRows) * kFormats[find_format(format)].panel_bytes(ceil_div(columns, kBlockColumns));
}

Matrix::Matrix(const Kernels& kernels, std::string_view format, int rows, int columns, std::span<uint8_t> memory,
               std::span<const uint32_t> codebook)
    : kernels_(kernels),
      format_(find_format(format)),
      rows_(rows),
      columns_(columns),
      data_(memory.data()),
      codebook_(codebook.data()) {
  if (memory.size() < packed_bytes(format, rows, columns)) throw std::invalid_argument("too little memory given");
  if (std::ssize(codebook) != (kFormats[format_].codes == Codes::kCodebook ? 1 << kFormats[format_].bits : 0))
    throw std::invalid_argument("the codebook does not suit the format");
  outliers_.resize(panels());
}

void Matrix::require_whole_panels(int first_row, int count) const {
  const int end_row = first_row + count;
  if (first_row < 0 || first_row % kPanelRows || end_row > rows_ || (end_row < rows_ && count % kPanelRows))
    throw std::invalid_argument("rows must come in whole panels");
}

void Matrix::load_floats(int first_row, std::span<const uint8_t> stored, std::string_view stored_type,
                         std::span<const float> importance, double delta_ratio) {
  const Format& source = kFormats[find_format(stored_type)];
  const size_t row_bytes = columns_ * (source.bits / 8);
  if (find_block_reader(format().name) || !source.is_float() || stored.size() % row_bytes)
    throw std::invalid_argument(std::string("cannot make ") + format().name + " from these rows of " + source.name);
  const int count = stored.size() / row_bytes;
  require_whole_panels(first_row, count);
  if ((!importance.empty() && std::ssize(importance) != columns_) || !(delta_ratio >= 0 && delta_ratio < 1))
    throw std::invalid_argument("importance or delta ratio does not suit the matrix");

  const int stride = blocks() * kBlockColumns;
  std::vector<float> weights(stride), values(kPanelRows * stride);
  for (int column = 0; column < columns_; column++) weights[column] = importance.empty() ? 1 : importance[column];
  const bool can_have_outliers = !format().is_float() && columns_ <= UINT16_MAX + 1;

  for (int done = 0; done < count; done += kPanelRows) {
    const int index = (first_row + done) / kPanelRows, rows = std::min(kPanelRows, count - done);
    const uint8_t* panel_rows = stored.data() + done * row_bytes;
    for (int row = 0; row < rows; row++)
      kernels_.widen(source.codes, panel_rows + row * row_bytes, columns_, &values[row * stride]);
    std::fill(values.begin() + rows * stride, values.end(), 0.0f);
    if (const size_t outliers = delta_ratio * rows * columns_; outliers && can_have_outliers) {
      encode_panel_with_outliers(index, values.data(), weights.data(), outliers);
    } else {
      encode_panel(index, values.data(), weights.data());
    }
  }
}

void Matrix::load_blocks(int first_row, const StoredBlocks& stored) {
  if (!find_block_reader(format().name) || stored.blocks < 1 || columns_ % (stored.blocks * kBlockColumns))
    throw std::invalid_argument(std::string("cannot make ") + format().name + " from these blocks");
  require_whole_panels(first_row, stored.rows);
  for (int done = 0; done < stored.rows; done += kPanelRows)
    repack_panel((first_row + done) / kPanelRows, stored, done);
}

// The panel begins at row `first_row` of `stored`.
void Matrix::repack_panel(int index, const StoredBlocks& stored, int first_row) {
  const BlockReader read_block = find_block_reader(format().name);
  const int parts = blocks() / stored.blocks, rows = std::min(kPanelRows, stored.rows - first_row);
  const size_t row_bytes = size_t(stored.blocks) * stored.block_bytes;
  LooseBlock loose{};
  for (int block = 0; block < blocks(); block++) {
    const uint8_t* first = stored.data + first_row * row_bytes + block / parts * stored.block_bytes;
    read_block(first, row_bytes, rows, block % parts, loose);
    pack_block(format(), loose, block, panel(index));
  }
}

// `values` is [kPanelRows][blocks * kBlockColumns], padded with zeros.
void Matrix::encode_panel(int index, const float* values, const float* importance) {
  alignas(64) float tile[kBlockColumns * kPanelRows];
  LooseBlock loose;
  for (int block = 0; block < blocks(); block++) {
    kernels_.transpose_block(values + block * kBlockColumns, blocks() * kBlockColumns, tile);
    if (format().is_float()) {
      kernels_.narrow(format().codes, tile, std::size(tile), panel(index) + format().block_offset(block));
    } else {
      kernels_.quantize_block(format(), tile, importance + block * kBlockColumns, loose);
      pack_block(format(), loose, block, panel(index));
    }
  }
}

// The largest weights are left out of the blocks, whose steps become finer, and kept apart.
void Matrix::encode_panel_with_outliers(int index, const float* values, const float* importance, size_t count) {
  const int stride = blocks() * kBlockColumns;
  std::vector<float> rest(values, values + kPanelRows * stride);
  std::vector<uint64_t> ranked(rest.size());  // magnitude in the high half, place in the low half
  for (size_t i = 0; i < rest.size(); i++) ranked[i] = uint64_t{std::bit_cast<uint32_t>(std::abs(rest[i]))} << 32 | i;
  std::nth_element(ranked.begin(), ranked.begin() + count, ranked.end(), std::greater());
  std::vector<uint32_t> places(ranked.begin(), ranked.begin() + count);
  std::erase_if(places, [&](uint32_t place) { return int(place % stride) >= columns_; });
  std::sort(places.begin(), places.end());
  for (uint32_t place : places) rest[place] = 0;
  encode_panel(index, rest.data(), importance);

  PanelOutliers& kept = outliers_[index];
  kept.row_starts.assign(kPanelRows + 1, 0);
  kept.entries.reserve(places.size());
  for (int row = 0; row < kPanelRows; row++)
    kernels().read_row(panel(index), codebook_, row, stride, &rest[row * stride]);
  for (uint32_t place : places) {
    kept.entries.push_back({uint16_t(place % stride), float_to_half(values[place] - rest[place])});
    kept.row_starts[place / stride + 1]++;
  }
  std::partial_sum(kept.row_starts.begin(), kept.row_starts.end(), kept.row_starts.begin());
}

void Matrix::read_row(int row, float* out) const {
  if (row < 0 || row >= rows_) throw std::out_of_range("row " + std::to_string(row) + " is outside the matrix");
  const int index = row / kPanelRows, within = row % kPanelRows;
  kernels().read_row(panel(index), codebook_, within, columns_, out);
  const PanelOutliers& kept = outliers_[index];
  if (kept.entries.empty()) return;
  for (uint32_t i = kept.row_starts[within]; i < kept.row_starts[within + 1]; i++)
    out[kept.entries[i].column] += half_to_float(kept.entries[i].half);
}

void Matrix::add_outliers(int panel, const float* input, float* sums) const {
  const PanelOutliers& kept = outliers_[panel];
  if (kept.entries.empty()) return;
  for (int row = 0; row < kPanelRows; row++) {
    float sum = 0;
    for (uint32_t i = kept.row_starts[row]; i < kept.row_starts[row + 1]; i++)
      sum += half_to_float(kept.entries[i].half) * input[kept.entries[i].column];
    sums[row] += sum;
  }
}

// The first word counts the panels that have outliers. Each of them follows with its index, its row starts and its
// entries.
std::vector<uint32_t> Matrix::save_outliers() const {
  std::vector<uint32_t> words(1);
  for (int index = 0; index < panels(); index++) {
    const PanelOutliers& kept = outliers_[index];
    if (kept.row_starts.empty()) continue;
    words[0]++;
    words.push_back(index);
    words.insert(words.end(), kept.row_starts.begin(), kept.row_starts.end());
    for (const Outlier& entry : kept.entries) words.push_back(std::bit_cast<uint32_t>(entry));
  }
  return words;
}

size_t Matrix::load_outliers(std::span<const uint8_t> saved) {
  size_t used = 0;
  const auto take = [&]<class T>(std::vector<T>& out, size_t count) {
    if (count * sizeof(T) > saved.size() - used) throw std::invalid_argument("the saved outliers are cut short");
    out.resize(count);
    std::copy_n(saved.data() + used, count * sizeof(T), reinterpret_cast<uint8_t*>(out.data()));
    used += count * sizeof(T);
  };
  std::vector<uint32_t> word;
  take(word, 1);
  for (uint32_t left = word[0]; left > 0; left--) {
    take(word, 1);
    PanelOutliers& kept = outliers_.at(word[0]);
    take(kept.row_starts, kPanelRows + 1);
    take(kept.entries, kept.row_starts.back());
  }
  return used;
}

size_t Matrix::outlier_bytes() const {
  size_t bytes = 0;
  for (const PanelOutliers& kept : outliers_)
    bytes += kept.entries.size() * sizeof(Outlier) + kept.row_starts.size() * sizeof(uint32_t);
  return bytes;
}

}  // namespace tokenmill
