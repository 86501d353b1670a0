// How weights lie in memory. The layout is the same for every instruction set.
//
// A matrix is cut into panels of 32 rows, and a panel into blocks of 32 columns. Within a block the rows are
// interleaved: each 32-bit word of codes (and each scale) is stored for row 0, row 1, ... row 31 before the next.
// A vector load therefore holds the same columns of neighbouring rows, a product needs no horizontal sums, and a
// panel is read front to back.
//
//   panel = [header] block block ...    some formats repeat a header every few blocks
//   block = codes fields                a weight is scale * (code - zero), or scale * code + base
//
// A format is a way to store codes and a way to store scales; a new one is usually one more row in kFormats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>

// The kernels call a format's functions in their inner loops, where most of each must fold into a constant. Left to
// itself GCC keeps some of the calls, which can double the instructions of a product with one token.
#define TOKENMILL_FOLDED __attribute__((always_inline)) constexpr

namespace tokenmill {

constexpr int kPanelRows = 32;
constexpr int kBlockColumns = 32;
constexpr int kQuads = kBlockColumns / 4;  // a quad is four neighbouring columns, a byte each

TOKENMILL_FOLDED int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

enum class Codes {
  kF32,  // the three float types store [column][row] and have no scales
  kF16,
  kBF16,
  kPlanes,     // `bits` per code, as planes of 8, 4, 2 and 1 bits, the widest holding the low bits
  kNonLinear,  // one 4-bit plane of indices into the format's levels
  kPairs,      // 11 levels; neighbours share 7 bits as first + 11 * second
  kCodebook,   // an index of `bits` picks the levels of `entry_columns` at once; see pack_codebook_indices
};

enum class Scaling {
  kNone,
  kScale,         // fields: F16 scale
  kScaleBase,     // fields: F16 scale, F16 base
  kCompact,       // fields: 16 bits that hold both, see kCompactZeroBits
  kSubScale,      // header: F16 factor; fields: an int8 scale per group
  kSubScaleBase,  // header: F16 factors of scale and -base; fields: a uint8 scale per group, then a uint8 base
  kOddSubScale,   // header: F16 factor; fields: one byte, with 4 bits n per group for a scale of (2n + 1) * unit
  kPowerOfTwo,    // fields: one byte, which is the exponent of a float32 scale
  kFloat8,        // header: F32 factor; fields: an unsigned E4M3 scale per group
  kScaleZero,     // header: an F32 scale whose lowest 4 bits hold the code that stands for zero
};

// The top 9 bits of a compact field are a float with 5 bits of exponent and 4 of mantissa, from 2^-24 up. The low 7
// say where zero lies among the codes, in 128ths of their range. Searching for the best such pair loses almost
// nothing against two F16 values and frees half a bit per weight.
constexpr int kCompactZeroBits = 7;
constexpr int kCompactScaleShift = 23 - 4;
constexpr uint32_t kCompactScaleOrigin = (127 - 24) << 23;

// A format with levels turns each 4-bit index into one of these codes. A code is the level plus the format's zero.
enum Levels { kIq4Levels, kFp4Levels, kIq3SLevels, kIq3XxsLevels, kIq2Levels, kIq1Levels };
alignas(16) constexpr uint8_t kLevels[][16] = {
    {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241},
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
    {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0},
    {66, 74, 82, 90, 98, 106, 114, 124, 58, 50, 42, 34, 26, 18, 10, 0},
    {51, 68, 86, 43, 43, 43, 43, 43, 35, 18, 0, 43, 43, 43, 43, 43},
    {2, 10, 18, 0, 8, 16},
};

// This is all that the kernels know of a format, so formats that agree in it share their kernels.
struct Packing {
  Codes codes;
  int bits;
  Scaling scaling = Scaling::kNone;
  int zero = 0;               // only without a base
  int group = kBlockColumns;  // columns that share a scale
  Levels levels = kIq4Levels;
  int entry_columns = 0;   // of a codebook
  bool has_signs = false;  // whether a codebook's entries are magnitudes, and each column has a sign bit
  float unit = 1;
  int header_blocks = 8;  // blocks that share a header

  bool operator==(const Packing&) const = default;

  TOKENMILL_FOLDED bool is_float() const { return scaling == Scaling::kNone; }
  TOKENMILL_FOLDED bool has_base() const {
    return scaling == Scaling::kScaleBase || scaling == Scaling::kCompact || scaling == Scaling::kSubScaleBase ||
           scaling == Scaling::kScaleZero;
  }
  TOKENMILL_FOLDED bool has_wide_header() const {
    return scaling == Scaling::kFloat8 || scaling == Scaling::kScaleZero;
  }
  TOKENMILL_FOLDED int groups() const { return kBlockColumns / group; }
  TOKENMILL_FOLDED int max_code() const {
    if (codes == Codes::kPlanes) return (1 << bits) - 1;
    if (codes == Codes::kPairs) return 10;
    int highest = 0;
    for (int code : kLevels[levels]) highest = code > highest ? code : highest;
    return highest;
  }

  // A codebook index has a low byte, and the high bits of all indices of a block share one or two more bytes.
  TOKENMILL_FOLDED int entries() const { return kBlockColumns / entry_columns; }
  TOKENMILL_FOLDED int high_index_bytes() const { return ceil_div(entries() * (bits - 8), 8); }

  TOKENMILL_FOLDED int fields() const {
    if (is_float() || scaling == Scaling::kScaleZero) return 0;
    if (scaling == Scaling::kCompact || scaling == Scaling::kOddSubScale) return 1;
    return groups() * (has_base() ? 2 : 1);
  }

  // Sizes and offsets are in bytes, for all rows of a panel.
  TOKENMILL_FOLDED int header_bytes() const {
    if (has_wide_header() || scaling == Scaling::kSubScaleBase) return kPanelRows * 4;
    return scaling == Scaling::kSubScale || scaling == Scaling::kOddSubScale ? kPanelRows * 2 : 0;
  }
  TOKENMILL_FOLDED int field_bytes() const {
    return kPanelRows * (header_bytes() || scaling == Scaling::kPowerOfTwo ? 1 : 2);
  }
  TOKENMILL_FOLDED int code_bytes() const {
    if (codes == Codes::kCodebook) return kPanelRows * (entries() + 4 * has_signs + high_index_bytes());
    return kPanelRows * (codes == Codes::kPairs ? 14 : bits * 4);
  }
  TOKENMILL_FOLDED int block_bytes() const { return code_bytes() + fields() * field_bytes(); }
  TOKENMILL_FOLDED size_t header_offset(size_t block) const {
    return block / header_blocks * (header_bytes() + header_blocks * block_bytes());
  }
  TOKENMILL_FOLDED size_t block_offset(size_t block) const {
    return (block / header_blocks + 1) * header_bytes() + block * block_bytes();
  }
  TOKENMILL_FOLDED size_t panel_bytes(int blocks) const { return block_offset(blocks - 1) + block_bytes(); }
};

struct Format : Packing {
  const char* name;

  constexpr Format(const char* name, Packing packing) : Packing(packing), name(name) {}
};

constexpr Packing codebook_packing(int index_bits, int entry_columns, Levels levels, int zero, int group, float unit) {
  const bool has_signs = levels != kIq1Levels;
  return {Codes::kCodebook, index_bits, Scaling::kOddSubScale, zero, group, levels, entry_columns, has_signs, unit};
}

inline constexpr Format kFormats[] = {
    {"F32", {Codes::kF32, 32}},
    {"F16", {Codes::kF16, 16}},
    {"BF16", {Codes::kBF16, 16}},

    // These are ours, made from floats at load.
    {"Q8", {Codes::kPlanes, 8, Scaling::kScale, 128}},
    {"Q6", {Codes::kPlanes, 6, Scaling::kCompact}},
    {"Q5", {Codes::kPlanes, 5, Scaling::kCompact}},
    {"Q4", {Codes::kPlanes, 4, Scaling::kCompact}},
    {"Q3H", {Codes::kPairs, 0, Scaling::kCompact}},
    {"Q3", {Codes::kPlanes, 3, Scaling::kCompact}},
    {"Q2", {Codes::kPlanes, 2, Scaling::kCompact}},

    // The rest are the types that files store, rearranged with every value kept.
    {"Q8_0", {Codes::kPlanes, 8, Scaling::kScale, 128}},
    {"Q5_0", {Codes::kPlanes, 5, Scaling::kScale, 16}},
    {"Q4_0", {Codes::kPlanes, 4, Scaling::kScale, 8}},
    {"Q5_1", {Codes::kPlanes, 5, Scaling::kScaleBase}},
    {"Q4_1", {Codes::kPlanes, 4, Scaling::kScaleBase}},
    {"Q6_K", {Codes::kPlanes, 6, Scaling::kSubScale, 32, 16}},
    {"Q5_K", {Codes::kPlanes, 5, Scaling::kSubScaleBase}},
    {"Q4_K", {Codes::kPlanes, 4, Scaling::kSubScaleBase}},
    {"Q3_K", {Codes::kPlanes, 3, Scaling::kSubScale, 4, 16}},
    {"Q2_K", {Codes::kPlanes, 2, Scaling::kSubScaleBase, 0, 16}},
    {"IQ4_NL", {Codes::kNonLinear, 4, Scaling::kScale, 128}},
    {"IQ4_XS", {Codes::kNonLinear, 4, Scaling::kSubScale, 128}},
    {"IQ3_S", codebook_packing(9, 4, kIq3SLevels, 15, 32, 1)},
    {"IQ3_XXS", codebook_packing(8, 4, kIq3XxsLevels, 62, 32, 0.25f)},
    {"IQ2_S", codebook_packing(10, 8, kIq2Levels, 43, 16, 0.125f)},
    {"IQ2_XS", codebook_packing(9, 8, kIq2Levels, 43, 16, 0.125f)},
    {"IQ2_XXS", codebook_packing(8, 8, kIq2Levels, 43, 32, 0.125f)},
    {"IQ1_M", codebook_packing(12, 8, kIq1Levels, 9, 16, 0.125f)},
    {"IQ1_S", codebook_packing(12, 8, kIq1Levels, 9, 16, 0.125f)},
    {"MXFP4", {Codes::kNonLinear, 4, Scaling::kPowerOfTwo, 12, 32, kFp4Levels}},
    {"NVFP4", {Codes::kNonLinear, 4, Scaling::kFloat8, 12, 16, kFp4Levels}},
    {"NVFP4_SCALED", {Codes::kNonLinear, 4, Scaling::kFloat8, 12, 16, kFp4Levels}},
    {"INT4_G128", {.codes = Codes::kPlanes, .bits = 4, .scaling = Scaling::kScaleZero, .header_blocks = 4}},
    {"INT4_G32", {.codes = Codes::kPlanes, .bits = 4, .scaling = Scaling::kScaleZero, .header_blocks = 1}},
};
constexpr int kNumFormats = std::size(kFormats);

// Kernels are compiled only for the first of the formats that are packed alike, which keeps the build short.
constexpr int first_packed_like(int format) {
  int first = 0;
  while (Packing(kFormats[first]) != Packing(kFormats[format])) first++;
  return first;
}

// Quantisers and file readers produce a block of a panel in this form, before its bits are packed.
//
// A quad holds a byte for each code. With a codebook it holds the index of the entry that begins there, if one does,
// and from bit 16 up the signs of its four columns. A header of 32 bits comes as its low half and its high half.
struct LooseBlock {
  alignas(64) uint32_t quads[kQuads][kPanelRows];
  uint16_t fields[4][kPanelRows];
  uint16_t header[2][kPanelRows];
};

}  // namespace tokenmill
