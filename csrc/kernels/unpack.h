// Turns kLanes rows of a packed block (weights/format.h) into registers. Only this file knows one format from another.
#pragma once

#include "kernels/simd/vector.h"
#include "weights/format.h"

namespace tokenmill::TOKENMILL_ISA {

template <int kFormat>
struct Unpacked {
  static constexpr Format kIs = kFormats[kFormat];
  static constexpr int kGroups = kIs.groups();

  Words quads[kQuads];  // a byte per code
  Floats scales[kGroups];
  Floats bases[kGroups];  // only if the format has them

  // Reads rows `row` to `row + kLanes - 1` of the panel.
  TOKENMILL_INLINE void read(const uint8_t* panel, int block, int row, const uint32_t* codebook) {
    const uint8_t* codes = panel + kIs.block_offset(block);
    if constexpr (kIs.codes == Codes::kPairs) {
      read_pairs(codes, row);
    } else if constexpr (kIs.codes == Codes::kCodebook) {
      read_entries(codes, row, codebook);
    } else {
      read_planes(codes, row);
    }
    read_scales(codes + kIs.code_bytes(), panel + kIs.header_offset(block), row);
  }

 private:
  static TOKENMILL_INLINE Words word(const uint8_t* codes, int index, int row) {
    return load<Words>(codes + 4 * (index * kPanelRows + row));
  }

  // Moves the quad's bits of one plane to their place in the code. Wider planes come first, in memory and in the code.
  template <int kWidth>
  static TOKENMILL_INLINE Words plane(const uint8_t* codes, int quad, int row) {
    if constexpr (!(kIs.bits & kWidth)) return Words{};
    constexpr int kBefore = kIs.bits & ~(2 * kWidth - 1);
    const Words stored = word(codes, kBefore + quad % kWidth, row);
    const int shift = quad / kWidth * kWidth - kBefore;
    return (shift >= 0 ? stored >> shift : stored << -shift) & (0x01010101u * ((1u << kWidth) - 1) << kBefore);
  }

  TOKENMILL_INLINE void read_planes(const uint8_t* codes, int row) {
    TOKENMILL_UNROLL
    for (int q = 0; q < kQuads; q++) {
      quads[q] = plane<8>(codes, q, row) | plane<4>(codes, q, row) | plane<2>(codes, q, row) | plane<1>(codes, q, row);
      if constexpr (kIs.codes == Codes::kNonLinear) quads[q] = look_up(kLevels[kIs.levels], quads[q]);
    }
  }

  TOKENMILL_INLINE void read_pairs(const uint8_t* codes, int row) {
    const Words rest = load_uint16(codes + 3 * 4 * kPanelRows + 2 * row);
    Words last = (rest | rest << 12) & 0x0F0F0F0F;
    TOKENMILL_UNROLL
    for (int w = 0; w < 4; w++) {
      const Words stored = w < 3 ? word(codes, w, row) : last;
      if (w < 3) last |= (stored & 0x80808080) >> (3 - w);
      quads[2 * w] = split_pairs(stored & 0x007F007F);
      quads[2 * w + 1] = split_pairs(stored >> 8 & 0x007F007F);
    }
  }

  // first + 11 * second becomes first + 256 * second. Up to 120, dividing by 11 is multiplying by 187 / 2048.
  static TOKENMILL_INLINE Words split_pairs(Words pairs) {
    return Words(HalfWords(pairs) + (HalfWords(pairs) * 187 >> 11) * 245);
  }

  static TOKENMILL_INLINE Words entry(const uint8_t* codes, int number, int row, const uint32_t* codebook) {
    constexpr int kHighBits = kIs.bits - 8;
    Words index = word(codes, number / 4, row) >> number % 4 * 8 & 0xFF;
    if constexpr (kHighBits > 0) {
      const uint8_t* bytes = codes + kIs.code_bytes() - kIs.high_index_bytes() * (kPanelRows - row);
      const Words high = kIs.high_index_bytes() == 2 ? load_uint16(bytes) : Words(load_int8(bytes));
      index |= high << 8 >> number * kHighBits & ((1 << kHighBits) - 1) << 8;
    }
    return gather(codebook, index);
  }

  // A word of the codebook has the levels of one quad in the low halves of its bytes, and those of any second quad in
  // the high halves. Gathers are the slow part, and this way one serves up to eight columns. A sign is the top bit of
  // the index of a level.
  TOKENMILL_INLINE void read_entries(const uint8_t* codes, int row, const uint32_t* codebook) {
    TOKENMILL_UNROLL
    for (int w = 0; w < 4; w++) {
      Words levels = entry(codes, w * kIs.entries() / 4, row, codebook);
      if constexpr (kIs.entry_columns == 4) levels |= entry(codes, 2 * w + 1, row, codebook) << 4;
      if constexpr (kIs.has_signs) levels |= word(codes, kIs.entries() / 4, row) << (3 - w) & 0x88888888;
      quads[2 * w] = look_up(kLevels[kIs.levels], levels & 0x0F0F0F0F);
      quads[2 * w + 1] = look_up(kLevels[kIs.levels], levels >> 4 & 0x0F0F0F0F);
    }
  }

  // E4M3's small values lack the leading 1. Subtracting it, rather than going through a subnormal float32, keeps the
  // processor on its fast path.
  static TOKENMILL_INLINE Floats from_e4m3(Ints bytes) {
    const Floats normal = Floats((bytes << 20) + ((127 - 7) << 23));
    return min(normal, normal + normal - 0x1p-6f);
  }

  TOKENMILL_INLINE void read_scales(const uint8_t* fields, const uint8_t* header, int row) {
    if constexpr (kIs.scaling == Scaling::kCompact) {
      const Words both = load_uint16(fields + 2 * row);
      constexpr int kZeros = 1 << kCompactZeroBits;
      scales[0] = Floats((both >> kCompactZeroBits << kCompactScaleShift) + kCompactScaleOrigin);
      bases[0] = scales[0] * (to_floats(Ints(both & (kZeros - 1))) * (-float(kIs.max_code()) / kZeros));
    } else if constexpr (kIs.scaling == Scaling::kScaleZero) {
      const Words both = load<Words>(header + 4 * row);
      scales[0] = Floats(both & ~15u);
      bases[0] = -scales[0] * to_floats(Ints(both & 15));
    } else if constexpr (kIs.scaling == Scaling::kPowerOfTwo) {
      scales[0] = Floats((load_int8(fields + row) & 0xFF) << 23);
    } else if constexpr (kIs.scaling == Scaling::kFloat8) {
      TOKENMILL_UNROLL
      for (int g = 0; g < kGroups; g++)
        scales[g] = load(header + 4 * row) * from_e4m3(load_int8(fields + g * kPanelRows + row));
    } else if constexpr (kIs.scaling == Scaling::kOddSubScale) {
      const Floats factor = load_halves(header + 2 * row) * kIs.unit;
      const Words doubled = Words(load_int8(fields + row)) << 1;
      TOKENMILL_UNROLL
      for (int g = 0; g < kGroups; g++) scales[g] = factor * to_floats(Ints((doubled >> 4 * g & 30) | 1));
    } else if constexpr (kIs.scaling == Scaling::kSubScale || kIs.scaling == Scaling::kSubScaleBase) {
      TOKENMILL_UNROLL
      for (int g = 0; g < kGroups; g++) {
        scales[g] = load_halves(header + 2 * row) * to_floats(load_int8(fields + g * kPanelRows + row));
        if constexpr (kIs.has_base())
          bases[g] = -load_halves(header + 2 * (kPanelRows + row)) *
                     to_floats(load_int8(fields + (kGroups + g) * kPanelRows + row));
      }
    } else {
      scales[0] = load_halves(fields + 2 * row);
      if constexpr (kIs.has_base()) bases[0] = load_halves(fields + 2 * (kPanelRows + row));
    }
  }
};

// Loads elements `index` to `index + kLanes - 1` of an array of F32, F16 or BF16.
TOKENMILL_INLINE Floats load_floats(Codes type, const uint8_t* array, size_t index) {
  if (type == Codes::kF32) return load(array + 4 * index);
  return type == Codes::kF16 ? load_halves(array + 2 * index) : load_bfloat16(array + 2 * index);
}

// Embeddings are looked up in the packed matrix, so that a tied output head needs no second copy.
template <int kFormat>
void read_row(const uint8_t* panel, const uint32_t* codebook, int row, int columns, float* out) {
  constexpr Format kIs = kFormats[kFormat];
  const int lane = row % kLanes, first_row = row - lane;
  if constexpr (kIs.is_float()) {
    for (int column = 0; column < columns; column++)
      out[column] = load_floats(kIs.codes, panel, column * kPanelRows + first_row)[lane];
  } else {
    for (int block = 0; block * kBlockColumns < columns; block++) {
      Unpacked<kFormat> weights;
      weights.read(panel, block, first_row, codebook);
      for (int i = 0; i < kBlockColumns && block * kBlockColumns + i < columns; i++) {
        const int code = weights.quads[i / 4][lane] >> i % 4 * 8 & 0xFF;
        float value = weights.scales[i / kIs.group][lane] * (code - kIs.zero);
        if constexpr (kIs.has_base()) value += weights.bases[i / kIs.group][lane];
        *out++ = value;
      }
    }
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
