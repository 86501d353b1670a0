// How weights lie in memory. The layout is the same for every instruction set.
//
// A matrix is cut into panels of 32 rows, and a panel into blocks of 32 columns. Within a block the rows are
// interleaved: each 32-bit word of codes (and each scale) is stored for row 0, row 1, ... row 31 before the next.
// A vector load therefore holds the same columns of neighbouring rows, a product needs no horizontal sums, and a
// panel is read front to back.
//
//   panel = [header] block block ...    formats with sub-scales repeat a header every 8 blocks
//   block = codes fields                a weight is scale * (code - zero), or scale * code + base
//
// A format is a way to store codes and a way to store scales; a new one is usually one more row in kFormats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>

namespace tokenmill {

constexpr int kPanelRows = 32;
constexpr int kBlockColumns = 32;
constexpr int kQuads = kBlockColumns / 4;  // a quad is four neighbouring columns, a byte each
constexpr int kBlocksPerHeader = 8;

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

enum class Codes {
  kF32,  // the three float types store [column][row] and have no scales
  kF16,
  kBF16,
  kPlanes,     // `bits` per code, as planes of 8, 4, 2 and 1 bits, the widest holding the low bits
  kNonLinear,  // one 4-bit plane of indices into kNonLinearLevels
  kPairs,      // 11 levels; neighbours share 7 bits as first + 11 * second
};

enum class Scaling {
  kNone,
  kScale,         // fields: F16 scale
  kScaleBase,     // fields: F16 scale, F16 base
  kCompact,       // fields: 16 bits that hold both, see kCompactZeroBits
  kSubScale,      // header: F16 factor; fields: an int8 scale per group
  kSubScaleBase,  // header: F16 factors of scale and -base; fields: a uint8 scale per group, then a uint8 base
};

// The top 9 bits of a compact field are a float with 5 bits of exponent and 4 of mantissa, from 2^-24 up. The low 7
// say where zero lies among the codes, in 128ths of their range. Searching for the best such pair loses almost
// nothing against two F16 values and frees half a bit per weight.
constexpr int kCompactZeroBits = 7;
constexpr int kCompactScaleShift = 23 - 4;
constexpr uint32_t kCompactScaleOrigin = (127 - 24) << 23;

// The levels of GGUF's IQ4 types, plus 128.
alignas(16) constexpr uint8_t kNonLinearLevels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                      129, 141, 153, 166, 181, 197, 217, 241};

struct Format {
  const char* name;
  Codes codes;
  int bits;
  Scaling scaling = Scaling::kNone;
  int zero = 0;               // only without a base
  int group = kBlockColumns;  // columns that share a scale

  constexpr bool is_float() const { return scaling == Scaling::kNone; }
  constexpr bool has_header() const { return scaling == Scaling::kSubScale || scaling == Scaling::kSubScaleBase; }
  constexpr bool has_base() const { return !is_float() && scaling != Scaling::kScale && scaling != Scaling::kSubScale; }
  constexpr int groups() const { return kBlockColumns / group; }
  constexpr int max_code() const {
    return codes == Codes::kPairs ? 10 : codes == Codes::kNonLinear ? 255 : (1 << bits) - 1;
  }

  constexpr int fields() const {
    if (is_float()) return 0;
    return groups() * (has_base() && scaling != Scaling::kCompact ? 2 : 1);
  }
  constexpr int header_fields() const { return !has_header() ? 0 : has_base() ? 2 : 1; }

  // Sizes and offsets in bytes, for all rows of a panel.
  constexpr int field_bytes() const { return kPanelRows * (has_header() ? 1 : 2); }
  constexpr int code_bytes() const { return kPanelRows * (codes == Codes::kPairs ? 14 : bits * 4); }
  constexpr int block_bytes() const { return code_bytes() + fields() * field_bytes(); }
  constexpr int header_bytes() const { return kPanelRows * 2 * header_fields(); }
  constexpr size_t header_offset(size_t block) const {
    return block / kBlocksPerHeader * (header_bytes() + kBlocksPerHeader * block_bytes());
  }
  constexpr size_t block_offset(size_t block) const {
    return (block / kBlocksPerHeader + 1) * header_bytes() + block * block_bytes();
  }
  constexpr size_t panel_bytes(int blocks) const { return block_offset(blocks - 1) + block_bytes(); }
};

inline constexpr Format kFormats[] = {
    {"F32", Codes::kF32, 32},
    {"F16", Codes::kF16, 16},
    {"BF16", Codes::kBF16, 16},

    // Ours, made from floats at load.
    {"Q8", Codes::kPlanes, 8, Scaling::kScale, 128},
    {"Q6", Codes::kPlanes, 6, Scaling::kCompact},
    {"Q5", Codes::kPlanes, 5, Scaling::kCompact},
    {"Q4", Codes::kPlanes, 4, Scaling::kCompact},
    {"Q3H", Codes::kPairs, 0, Scaling::kCompact},
    {"Q3", Codes::kPlanes, 3, Scaling::kCompact},
    {"Q2", Codes::kPlanes, 2, Scaling::kCompact},

    // GGUF's, rearranged with every value kept.
    {"Q8_0", Codes::kPlanes, 8, Scaling::kScale, 128},
    {"Q5_0", Codes::kPlanes, 5, Scaling::kScale, 16},
    {"Q4_0", Codes::kPlanes, 4, Scaling::kScale, 8},
    {"Q5_1", Codes::kPlanes, 5, Scaling::kScaleBase},
    {"Q4_1", Codes::kPlanes, 4, Scaling::kScaleBase},
    {"Q6_K", Codes::kPlanes, 6, Scaling::kSubScale, 32, 16},
    {"Q5_K", Codes::kPlanes, 5, Scaling::kSubScaleBase},
    {"Q4_K", Codes::kPlanes, 4, Scaling::kSubScaleBase},
    {"Q3_K", Codes::kPlanes, 3, Scaling::kSubScale, 4, 16},
    {"Q2_K", Codes::kPlanes, 2, Scaling::kSubScaleBase, 0, 16},
    {"IQ4_NL", Codes::kNonLinear, 4, Scaling::kScale, 128},
    {"IQ4_XS", Codes::kNonLinear, 4, Scaling::kSubScale, 128},
};
constexpr int kNumFormats = std::size(kFormats);

// One block of a panel before its bits are packed: what quantisers and file readers produce.
struct LooseBlock {
  alignas(64) uint32_t quads[kQuads][kPanelRows];
  uint16_t fields[4][kPanelRows];
  uint16_t header[2][kPanelRows];
};

}  // namespace tokenmill
