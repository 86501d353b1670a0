#include "weights/pack.h"

#include <algorithm>
#include <cstring>

namespace tokenmill {
namespace {

// A plane of `kWidth` bits has as many words. Quad q lies in word q % kWidth, at bit q - q % kWidth of each byte.
// If the codes have such a plane, this writes it and moves `out` past it.
template <int kWidth>
void pack_plane(int bits, const LooseBlock& loose, uint8_t*& out) {
  if (!(bits & kWidth)) return;
  constexpr uint32_t kMask = 0x01010101u * ((1u << kWidth) - 1);
  const int low_bit = bits & -2 * kWidth;  // the wider planes hold the bits below
  uint8_t* __restrict plane = out;
  for (int word = 0; word < kWidth; word++)
    for (int row = 0; row < kPanelRows; row++) {
      uint32_t packed = 0;
      for (int shift = 0; shift < kQuads; shift += kWidth)
        packed |= (loose.quads[word + shift][row] >> low_bit & kMask) << shift;
      std::memcpy(plane + 4 * (word * kPanelRows + row), &packed, 4);
    }
  out += 4 * kWidth * kPanelRows;
}

void pack_planes(int bits, const LooseBlock& loose, uint8_t* out) {
  pack_plane<8>(bits, loose, out);
  pack_plane<4>(bits, loose, out);
  pack_plane<2>(bits, loose, out);
  pack_plane<1>(bits, loose, out);
}

// 16 pairs make four words with 7 bits in each byte: word w has quad 2w in its even bytes and quad 2w + 1 in its odd
// ones. Three are stored as they are. The fourth hides its top 3 bits in their spare bits and keeps the rest in half a
// word.
void pack_pairs(const LooseBlock& loose, uint8_t* out) {
  uint32_t words[4][kPanelRows];
  uint16_t rest[kPanelRows];
  const auto pairs = [](uint32_t quad) { return (quad & 0x00FF00FF) + 11 * (quad >> 8 & 0x00FF00FF); };
  for (int row = 0; row < kPanelRows; row++) {
    for (int w = 0; w < 4; w++)
      words[w][row] = pairs(loose.quads[2 * w][row]) | pairs(loose.quads[2 * w + 1][row]) << 8;
    const uint32_t last = words[3][row];
    for (int w = 0; w < 3; w++) words[w][row] |= last << (3 - w) & 0x80808080;
    rest[row] = (last & 0x0F0F) | (last >> 12 & 0xF0F0);
  }
  std::memcpy(out, words, 3 * sizeof words[0]);
  std::memcpy(out + 3 * sizeof words[0], rest, sizeof rest);
}

// The low bytes of the indices come first, four in a word. If there are signs, a word of them follows, in which byte i
// has the sign of column i of quad 2w + h at bit 4h + w. The high bits of the indices come last.
void pack_codebook_indices(const Format& format, const LooseBlock& loose, uint8_t* out) {
  uint32_t low[2][kPanelRows] = {}, signs[kPanelRows] = {};
  uint16_t high[kPanelRows] = {};
  for (int entry = 0; entry < format.entries(); entry++) {
    const uint32_t* indices = loose.quads[entry * format.entry_columns / 4];
    for (int row = 0; row < kPanelRows; row++) {
      low[entry / 4][row] |= (indices[row] & 0xFF) << entry % 4 * 8;
      high[row] |= (indices[row] >> 8 & 0xFF) << entry * (format.bits - 8);
    }
  }
  // The multiplication copies four neighbouring bits so that each becomes the lowest bit of one byte.
  for (int quad = 0; quad < kQuads; quad++)
    for (int row = 0; row < kPanelRows; row++)
      signs[row] |= ((loose.quads[quad][row] >> 16) * 0x00204081 & 0x01010101) << (quad % 2 * 4 + quad / 2);

  const auto append = [&](const void* from, size_t bytes) {
    out = std::copy_n(static_cast<const uint8_t*>(from), bytes, out);
  };
  append(low, format.entries() * kPanelRows);
  if (format.has_signs) append(signs, sizeof signs);
  if (format.high_index_bytes() == 2) append(high, sizeof high);
  if (format.high_index_bytes() == 1) std::copy_n(high, kPanelRows, out);
}

void pack_header(const Format& format, const LooseBlock& loose, uint8_t* out) {
  if (!format.has_wide_header()) {
    std::memcpy(out, loose.header, format.header_bytes());
    return;
  }
  uint32_t words[kPanelRows];
  for (int row = 0; row < kPanelRows; row++) words[row] = loose.header[0][row] | uint32_t{loose.header[1][row]} << 16;
  std::memcpy(out, words, sizeof words);
}

}  // namespace

void pack_block(const Format& format, const LooseBlock& loose, int block, uint8_t* panel) {
  uint8_t* out = panel + format.block_offset(block);
  if (format.codes == Codes::kPairs) {
    pack_pairs(loose, out);
  } else if (format.codes == Codes::kCodebook) {
    pack_codebook_indices(format, loose, out);
  } else {
    pack_planes(format.bits, loose, out);
  }

  out += format.code_bytes();
  if (format.field_bytes() == sizeof loose.fields[0]) {
    std::memcpy(out, loose.fields, format.fields() * format.field_bytes());
    return;
  }
  for (int field = 0; field < format.fields(); field++) out = std::copy_n(loose.fields[field], kPanelRows, out);
  pack_header(format, loose, panel + format.header_offset(block));
}

}  // namespace tokenmill
