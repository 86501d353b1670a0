#include "weights/gguf_blocks.h"

#include <cstring>
#include <utility>

namespace tokenmill {
namespace {

uint16_t read_u16(const uint8_t* bytes) { return bytes[0] | bytes[1] << 8; }

// 16 bytes: the low halves are columns 0 to 15, the high halves 16 to 31.
void read_nibbles(const uint8_t* __restrict bytes, RowBlock& out) {
  for (int i = 0; i < 16; i++) {
    out.codes[i] = bytes[i] & 15;
    out.codes[i + 16] = bytes[i] >> 4;
  }
}

// 32 bytes, one per column: adds `width` bits from bit `from` of each to the code, at bit `to`.
void add_bits(const uint8_t* __restrict bytes, int from, int width, int to, RowBlock& out) {
  for (int i = 0; i < kBlockColumns; i++) out.codes[i] |= (bytes[i] >> from & ((1 << width) - 1)) << to;
}

// scale, 32 int8
void read_q8_0(const uint8_t* __restrict stored, int, RowBlock& out) {
  out.fields[0] = read_u16(stored);
  for (int i = 0; i < kBlockColumns; i++) out.codes[i] = stored[2 + i] ^ 0x80;
}

// scale, [base], [32 fifth bits], nibbles
template <bool kBase, bool kFifthBit>
void read_small_block(const uint8_t* stored, int, RowBlock& out) {
  out.fields[0] = read_u16(stored);
  if (kBase) out.fields[1] = read_u16(stored + 2);
  const uint8_t* rest = stored + (kBase ? 4 : 2);
  read_nibbles(rest + (kFifthBit ? 4 : 0), out);
  if (kFifthBit)
    for (int i = 0; i < kBlockColumns; i++) out.codes[i] |= (rest[i / 8] >> i % 8 & 1) << 4;
}

// 16 bytes of 4-bit scale and base, 64 of codes, two factors
void read_q2_k(const uint8_t* stored, int part, RowBlock& out) {
  add_bits(stored + 16 + part / 4 * 32, part % 4 * 2, 2, 0, out);
  for (int group = 0; group < 2; group++) {
    out.fields[group] = stored[2 * part + group] & 15;
    out.fields[2 + group] = stored[2 * part + group] >> 4;
  }
  std::memcpy(out.header, stored + 80, 4);
}

// 32 bytes of third bits, 64 of low bits, 12 of 6-bit scales, factor
void read_q3_k(const uint8_t* stored, int part, RowBlock& out) {
  add_bits(stored + 32 + part / 4 * 32, part % 4 * 2, 2, 0, out);
  add_bits(stored, part, 1, 2, out);
  const uint8_t* scales = stored + 96;
  for (int group = 0; group < 2; group++) {
    const int i = 2 * part + group;
    out.fields[group] = ((scales[i % 8] >> i / 8 * 4 & 15) | (scales[8 + i % 4] >> i / 4 * 2 & 3) << 4) - 32;
  }
  out.header[0] = read_u16(stored + 108);
}

// two factors, 12 bytes of 6-bit scales and bases, [32 of fifth bits], 128 of nibbles
template <bool kFifthBit>
void read_q4_k(const uint8_t* stored, int part, RowBlock& out) {
  std::memcpy(out.header, stored, 4);
  const uint8_t* packed = stored + 4 + part % 4;
  out.fields[0] = part < 4 ? packed[0] & 63 : (packed[8] & 15) | packed[0] >> 6 << 4;
  out.fields[1] = part < 4 ? packed[4] & 63 : packed[8] >> 4 | packed[4] >> 6 << 4;
  add_bits(stored + (kFifthBit ? 48 : 16) + part / 2 * 32, part % 2 * 4, 4, 0, out);
  if (kFifthBit) add_bits(stored + 16, part, 1, 4, out);
}

// 128 bytes of nibbles, 64 of high bits, 16 int8 scales, factor
void read_q6_k(const uint8_t* stored, int part, RowBlock& out) {
  add_bits(stored + part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4, 4, 0, out);
  add_bits(stored + 128 + part / 4 * 32, part % 4 * 2, 2, 4, out);
  for (int group = 0; group < 2; group++) out.fields[group] = stored[192 + 2 * part + group];
  out.header[0] = read_u16(stored + 208);
}

// factor, 2 bytes of the scales' high bits, 4 of their low bits, 128 of nibbles
void read_iq4_xs(const uint8_t* stored, int part, RowBlock& out) {
  out.header[0] = read_u16(stored);
  out.fields[0] = ((stored[4 + part / 2] >> part % 2 * 4 & 15) | (read_u16(stored + 2) >> part * 2 & 3) << 4) - 32;
  read_nibbles(stored + 8 + part * 16, out);
}

constexpr std::pair<std::string_view, BlockReader> kReaders[] = {
    {"Q8_0", read_q8_0},
    {"Q5_0", read_small_block<false, true>},
    {"Q4_0", read_small_block<false, false>},
    {"Q5_1", read_small_block<true, true>},
    {"Q4_1", read_small_block<true, false>},
    {"Q6_K", read_q6_k},
    {"Q5_K", read_q4_k<true>},
    {"Q4_K", read_q4_k<false>},
    {"Q3_K", read_q3_k},
    {"Q2_K", read_q2_k},
    {"IQ4_NL", read_small_block<false, false>},
    {"IQ4_XS", read_iq4_xs},
};

}  // namespace

BlockReader find_block_reader(std::string_view name) {
  for (const auto& [type, reader] : kReaders)
    if (type == name) return reader;
  return nullptr;
}

}  // namespace tokenmill
