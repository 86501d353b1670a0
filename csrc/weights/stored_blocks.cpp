#include "weights/stored_blocks.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace tokenmill {
namespace {

// Four quads, or 16 columns, fill a vector register of any processor.
typedef uint32_t Quads __attribute__((vector_size(16)));

// This is one row of a LooseBlock. The fields are those that the type's entry in kFormats describes.
struct RowBlock {
  Quads codes[2];
  uint16_t fields[4];
  uint16_t header[2];
};

uint16_t read_u16(const uint8_t* bytes) { return bytes[0] | bytes[1] << 8; }
uint32_t read_u32(const uint8_t* bytes) { return read_u16(bytes) | uint32_t{read_u16(bytes + 2)} << 16; }

// Gives `width` bits, from bit `from` on, of each of 16 bytes.
Quads read_bits(const uint8_t* bytes, int from, int width) {
  Quads quads;
  std::memcpy(&quads, bytes, sizeof quads);
  return quads >> from & 0x01010101u * ((1u << width) - 1);
}

// The low halves of 16 bytes are columns 0 to 15, and the high halves 16 to 31.
void read_nibbles(const uint8_t* bytes, RowBlock& out) {
  for (int half = 0; half < 2; half++) out.codes[half] = read_bits(bytes, 4 * half, 4);
}

// Takes a byte for each column, and adds `width` bits from bit `from` of it to the code, at bit `to`.
void add_bits(const uint8_t* bytes, int from, int width, int to, RowBlock& out) {
  for (int half = 0; half < 2; half++) out.codes[half] |= read_bits(bytes + 16 * half, from, width) << to;
}

void read_q8_0(const uint8_t* stored, int, RowBlock& out) {
  out.fields[0] = read_u16(stored);
  for (int half = 0; half < 2; half++) out.codes[half] = read_bits(stored + 2 + 16 * half, 0, 8) ^ 0x80808080;
}

// Moves each of 16 bits to bit 4 of its own byte.
Quads spread_fifth_bits(uint32_t bits) {
  const Quads fours = Quads{bits, bits >> 4, bits >> 8, bits >> 12} & 15;
  return (fours << 4 | fours << 11 | fours << 18 | fours << 25) & 0x10101010;
}

template <bool kBase, bool kFifthBit>
void read_small_block(const uint8_t* stored, int, RowBlock& out) {
  out.fields[0] = read_u16(stored);
  if (kBase) out.fields[1] = read_u16(stored + 2);
  const uint8_t* rest = stored + (kBase ? 4 : 2);
  read_nibbles(rest + (kFifthBit ? 4 : 0), out);
  if (kFifthBit)
    for (int half = 0; half < 2; half++) out.codes[half] |= spread_fifth_bits(read_u16(rest + 2 * half));
}

void read_q2_k(const uint8_t* stored, int part, RowBlock& out) {
  add_bits(stored + 16 + part / 4 * 32, part % 4 * 2, 2, 0, out);
  for (int group = 0; group < 2; group++) {
    out.fields[group] = stored[2 * part + group] & 15;
    out.fields[2 + group] = stored[2 * part + group] >> 4;
  }
  std::memcpy(out.header, stored + 80, 4);
}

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

template <bool kFifthBit>
void read_q4_k(const uint8_t* stored, int part, RowBlock& out) {
  std::memcpy(out.header, stored, 4);
  const uint8_t* packed = stored + 4 + part % 4;
  out.fields[0] = part < 4 ? packed[0] & 63 : (packed[8] & 15) | packed[0] >> 6 << 4;
  out.fields[1] = part < 4 ? packed[4] & 63 : packed[8] >> 4 | packed[4] >> 6 << 4;
  add_bits(stored + (kFifthBit ? 48 : 16) + part / 2 * 32, part % 2 * 4, 4, 0, out);
  if (kFifthBit) add_bits(stored + 16, part, 1, 4, out);
}

void read_q6_k(const uint8_t* stored, int part, RowBlock& out) {
  add_bits(stored + part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4, 4, 0, out);
  add_bits(stored + 128 + part / 4 * 32, part % 4 * 2, 2, 4, out);
  for (int group = 0; group < 2; group++) out.fields[group] = stored[192 + 2 * part + group];
  out.header[0] = read_u16(stored + 208);
}

void read_iq4_xs(const uint8_t* stored, int part, RowBlock& out) {
  out.header[0] = read_u16(stored);
  out.fields[0] = ((stored[4 + part / 2] >> part % 2 * 4 & 15) | (read_u16(stored + 2) >> part * 2 & 3) << 4) - 32;
  read_nibbles(stored + 8 + part * 16, out);
}

// Gives eight columns their signs and their codebook entry. An entry of four columns needs a `second` index.
void set_entries(int octet, uint32_t signs, uint32_t first, uint32_t second, RowBlock& out) {
  out.codes[octet / 2][octet % 2 * 2] = first | (signs & 15) << 16;
  out.codes[octet / 2][octet % 2 * 2 + 1] = second | signs >> 4 << 16;
}

// Where only seven signs are stored, the eighth makes the number of negative ones even.
uint32_t with_parity(uint32_t signs) { return (signs & 127) | (std::popcount(signs & 127) & 1) << 7; }

void read_iq3_s(const uint8_t* stored, int part, RowBlock& out) {
  out.header[0] = read_u16(stored);
  out.fields[0] = stored[106 + part / 2] >> part % 2 * 4 & 15;
  const auto index = [&](int i) { return stored[2 + 8 * part + i] | (stored[66 + part] >> i & 1) << 8; };
  for (int i = 0; i < 4; i++) set_entries(i, stored[74 + 4 * part + i], index(2 * i), index(2 * i + 1), out);
}

void read_iq3_xxs(const uint8_t* stored, int part, RowBlock& out) {
  const uint8_t* indices = stored + 2 + 8 * part;
  const uint32_t word = read_u32(stored + 66 + 4 * part);
  out.header[0] = read_u16(stored);
  out.fields[0] = word >> 28;
  for (int i = 0; i < 4; i++) set_entries(i, with_parity(word >> 7 * i), indices[2 * i], indices[2 * i + 1], out);
}

void read_iq2_s(const uint8_t* stored, int part, RowBlock& out) {
  out.header[0] = read_u16(stored);
  out.fields[0] = stored[74 + part];
  for (int i = 0; i < 4; i++) {
    const uint32_t index = stored[2 + 4 * part + i] | (stored[66 + part] >> 2 * i & 3) << 8;
    set_entries(i, stored[34 + 4 * part + i], index, 0, out);
  }
}

void read_iq2_xs(const uint8_t* stored, int part, RowBlock& out) {
  out.header[0] = read_u16(stored);
  out.fields[0] = stored[66 + part];
  for (int i = 0; i < 4; i++) {
    const uint32_t both = read_u16(stored + 2 + 8 * part + 2 * i);
    set_entries(i, with_parity(both >> 9), both & 511, 0, out);
  }
}

void read_iq2_xxs(const uint8_t* stored, int part, RowBlock& out) {
  const uint8_t* indices = stored + 2 + 8 * part;
  const uint32_t word = read_u32(indices + 4);
  out.header[0] = read_u16(stored);
  out.fields[0] = word >> 28;
  for (int i = 0; i < 4; i++) set_entries(i, with_parity(word >> 7 * i), indices[i], 0, out);
}

void read_iq1_m(const uint8_t* stored, int part, RowBlock& out) {
  for (int i = 0; i < 4; i++) out.header[0] |= stored[49 + 2 * i] >> 4 << 4 * i;
  const uint32_t scales = read_u16(stored + 48 + part / 2 * 2) >> part % 2 * 6;
  out.fields[0] = (scales & 7) | (scales >> 3 & 7) << 4;
  const uint32_t high = read_u16(stored + 32 + 2 * part);
  for (int i = 0; i < 4; i++) set_entries(i, 0, stored[4 * part + i] | (high >> 4 * i & 15) << 8, 0, out);
}

// IQ1_S is held as IQ1_M is, so both groups get the one scale, and each index the one bit that shifts its levels.
void read_iq1_s(const uint8_t* stored, int part, RowBlock& out) {
  const uint32_t word = read_u16(stored + 34 + 2 * part);
  out.header[0] = read_u16(stored);
  out.fields[0] = (word >> 12 & 7) * 0x11;
  for (int i = 0; i < 4; i++)
    set_entries(i, 0, stored[2 + 4 * part + i] | (word >> 3 * i & 7) << 8 | word >> 15 << 11, 0, out);
}

// The levels are twice FP4's values, so the scale is halved. The two smallest scales would then be subnormal, which
// makes a processor crawl, and they are common because they mark blocks of zeros. They become 0.
void read_mxfp4(const uint8_t* stored, int, RowBlock& out) {
  out.fields[0] = std::max(stored[0] - 1, 0);
  read_nibbles(stored + 1, out);
}

// The factor is halved because the levels are twice FP4's values.
template <bool kHasFactor>
void read_nvfp4(const uint8_t* stored, int part, RowBlock& out) {
  const float factor = 0.5f * (kHasFactor ? std::bit_cast<float>(read_u32(stored)) : 1.0f);
  std::memcpy(out.header, &factor, sizeof factor);
  const uint8_t* block = stored + (kHasFactor ? 4 : 0);
  for (int group = 0; group < 2; group++) {
    const uint8_t scale = block[2 * part + group];
    out.fields[group] = scale == 0x7F ? 0 : scale & 0x7F;  // GGML reads E4M3's NaN as 0
    const uint8_t* pairs = block + 4 + 16 * part + 8 * group;
    const uint32_t first = read_u32(pairs), second = read_u32(pairs + 4);
    out.codes[group] = Quads{first, second, first >> 4, second >> 4} & 0x0F0F0F0F;
  }
}

void read_int4(const uint8_t* stored, int part, RowBlock& out) {
  std::memcpy(out.header, stored, 4);
  std::memcpy(out.codes, stored + 4 + part * kBlockColumns, kBlockColumns);
}

// Turns four quads of each of four rows into the four rows of each quad.
void transpose(const Quads& a, const Quads& b, const Quads& c, const Quads& d, Quads* out) {
  const auto zip_low = [](Quads x, Quads y) { return Quads{x[0], y[0], x[1], y[1]}; };
  const auto zip_high = [](Quads x, Quads y) { return Quads{x[2], y[2], x[3], y[3]}; };
  out[0] = zip_low(zip_low(a, c), zip_low(b, d));
  out[1] = zip_high(zip_low(a, c), zip_low(b, d));
  out[2] = zip_low(zip_high(a, c), zip_high(b, d));
  out[3] = zip_high(zip_high(a, c), zip_high(b, d));
}

// Loading a model is mostly this loop. It takes four rows at a time, so that their codes stay in registers.
template <auto kReadRow>
[[gnu::flatten]] void read_rows(const uint8_t* __restrict first, size_t row_bytes, int rows, int part,
                                LooseBlock& __restrict out) {
  for (int row = 0; row < kPanelRows; row += 4) {
    RowBlock read[4] = {};
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      if (row + i >= rows) continue;
      kReadRow(first + (row + i) * row_bytes, part, read[i]);
      for (int field = 0; field < 4; field++) out.fields[field][row + i] = read[i].fields[field];
      for (int field = 0; field < 2; field++) out.header[field][row + i] = read[i].header[field];
    }
    Quads quads[kQuads];
    for (int half = 0; half < 2; half++)
      transpose(read[0].codes[half], read[1].codes[half], read[2].codes[half], read[3].codes[half], quads + 4 * half);
    for (int quad = 0; quad < kQuads; quad++) std::memcpy(&out.quads[quad][row], &quads[quad], sizeof(Quads));
  }
}

constexpr std::pair<std::string_view, BlockReader> kReaders[] = {
    {"Q8_0", read_rows<read_q8_0>},
    {"Q5_0", read_rows<read_small_block<false, true>>},
    {"Q4_0", read_rows<read_small_block<false, false>>},
    {"Q5_1", read_rows<read_small_block<true, true>>},
    {"Q4_1", read_rows<read_small_block<true, false>>},
    {"Q6_K", read_rows<read_q6_k>},
    {"Q5_K", read_rows<read_q4_k<true>>},
    {"Q4_K", read_rows<read_q4_k<false>>},
    {"Q3_K", read_rows<read_q3_k>},
    {"Q2_K", read_rows<read_q2_k>},
    {"IQ4_NL", read_rows<read_small_block<false, false>>},
    {"IQ4_XS", read_rows<read_iq4_xs>},
    {"IQ3_S", read_rows<read_iq3_s>},
    {"IQ3_XXS", read_rows<read_iq3_xxs>},
    {"IQ2_S", read_rows<read_iq2_s>},
    {"IQ2_XS", read_rows<read_iq2_xs>},
    {"IQ2_XXS", read_rows<read_iq2_xxs>},
    {"IQ1_M", read_rows<read_iq1_m>},
    {"IQ1_S", read_rows<read_iq1_s>},
    {"MXFP4", read_rows<read_mxfp4>},
    {"NVFP4", read_rows<read_nvfp4<false>>},
    {"NVFP4_SCALED", read_rows<read_nvfp4<true>>},
    {"INT4_G128", read_rows<read_int4>},
    {"INT4_G32", read_rows<read_int4>},
};

}  // namespace

BlockReader find_block_reader(std::string_view name) {
  for (const auto& [type, reader] : kReaders)
    if (type == name) return reader;
  return nullptr;
}

}  // namespace tokenmill
