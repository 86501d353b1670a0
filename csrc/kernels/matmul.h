// Matrix products, for one token or many.
//
// The weights stand still and the tokens pass by: a tile of one block is unpacked into registers once, and then meets
// every token, whose inputs are broadcast four columns at a time. The running sums live in L1, not in registers, so the
// token count is an ordinary loop bound. Decode, small batches and prefill are the same instructions in the same order.
#pragma once

#include "kernels/kernels.h"
#include "kernels/unpack.h"

namespace tokenmill::TOKENMILL_ISA {

// A tile takes half of the registers; each broadcast input then serves this many vectors of rows.
constexpr int kTileVectors = kRegisters / 2 / kQuads;
constexpr int kTileRows = kTileVectors * kLanes;
constexpr size_t kPrefetchBytes = 2048;

constexpr InputFormat input_format(const Format& format) {
  if (format.is_float()) return {true, false, kBlockColumns, 0};
  return {false, needs_limited_pairs(format.max_code()), format.group, format.has_base() ? 1.0f : -format.zero};
}

TOKENMILL_INLINE void quantize_input(const InputFormat& format, const Floats* values, InputBlock& out) {
  constexpr int kVectors = kBlockColumns / kLanes;
  Ints peak{};
  for (int v = 0; v < kVectors; v++) {
    peak = max_magnitude(peak, values[v]);
    if (format.limit_pairs) peak = max_magnitude(peak, values[v] + swap_neighbours(values[v]));
  }
  const float scale = reduce_magnitude(peak) * (1.0f / 127);
  const float inverse = scale > 1e-35f ? 1 / scale : 0;
  Floats halves[2] = {};
  for (int v = 0; v < kVectors; v++) {
    const Ints codes = round_to_ints(values[v] * inverse);
    store_int8(out.codes + v * kLanes, codes);
    halves[2 * v / kVectors] += to_floats(codes);
  }
  out.scale = scale;
  if (format.group == kBlockColumns) {
    out.sums[0] = reduce_add(halves[0] + halves[1]) * format.sum_factor * scale;
  } else {
    for (int g = 0; g < 2; g++) out.sums[g] = reduce_add(halves[g]) * format.sum_factor * scale;
  }
}

inline void convert_input(const InputFormat& format, const float* row, int columns, uint8_t* out, size_t block_stride) {
  for (int first = 0; first < columns; first += kBlockColumns, out += block_stride) {
    Floats values[kBlockColumns / kLanes];
    for (int i = 0; i < kBlockColumns; i += kLanes)
      values[i / kLanes] = keep_first(load(row + first + i), columns - first - i, 0);
    if (format.is_float) {
      for (int i = 0; i < kBlockColumns; i += kLanes) store(out + i * sizeof(float), values[i / kLanes]);
    } else {
      quantize_input(format, values, *reinterpret_cast<InputBlock*>(out));
    }
  }
}

template <int kFormat>
TOKENMILL_INLINE void multiply_quantized_tile(const uint8_t* panel, int block, int row, const uint8_t* input,
                                              int tokens, float* sums) {
  constexpr Format kIs = kFormats[kFormat];
  constexpr int kGroups = kIs.groups(), kGroupQuads = kIs.group / 4;
  Unpacked<kFormat> tile[kTileVectors];
  TOKENMILL_UNROLL
  for (int v = 0; v < kTileVectors; v++) tile[v].read(panel, block, row + v * kLanes);

  const InputBlock* token = reinterpret_cast<const InputBlock*>(input);
  for (const InputBlock* end = token + tokens; token < end; token++, sums += kStripRows) {
    Floats sum[kTileVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kTileVectors; v++) {
      sum[v] = load(sums + v * kLanes);
      TOKENMILL_UNROLL
      for (int g = 0; g < kGroups; g++) {
        const Floats product =
            to_floats(dot<kIs.max_code(), kGroupQuads>(tile[v].quads + g * kGroupQuads, token->codes + g * kIs.group));
        const Floats input_scale = splat(token->scale), input_sum = splat(token->sums[g]);
        if constexpr (kIs.has_base()) {
          sum[v] += fma(product * input_scale, tile[v].scales[g], tile[v].bases[g] * input_sum);
        } else {
          sum[v] = fma(fma(product, input_scale, input_sum), tile[v].scales[g], sum[v]);
        }
      }
    }
    // Stored only now, or the compiler would have to assume that the inputs changed, and broadcast them again.
    TOKENMILL_UNROLL
    for (int v = 0; v < kTileVectors; v++) store(sums + v * kLanes, sum[v]);
  }
}

template <int kFormat>
TOKENMILL_INLINE void multiply_float_tile(const uint8_t* panel, int block, int row, const uint8_t* input, int tokens,
                                          float* sums) {
  constexpr Format kIs = kFormats[kFormat];
  constexpr int kColumns = kQuads;  // as many registers as a quantised tile
  for (int first = 0; first < kBlockColumns; first += kColumns) {
    Floats tile[kColumns][kTileVectors];
    TOKENMILL_UNROLL
    for (int c = 0; c < kColumns; c++) {
      TOKENMILL_UNROLL
      for (int v = 0; v < kTileVectors; v++)
        tile[c][v] =
            load_floats(kIs.codes, panel + kIs.block_offset(block), (first + c) * kPanelRows + row + v * kLanes);
    }
    for (int token = 0; token < tokens; token++) {
      const float* inputs = reinterpret_cast<const float*>(input) + token * kBlockColumns + first;
      Floats sum[kTileVectors];
      TOKENMILL_UNROLL
      for (int v = 0; v < kTileVectors; v++) {
        // Summing these columns apart shortens both the dependency chain and the rounding error.
        sum[v] = tile[0][v] * inputs[0];
        TOKENMILL_UNROLL
        for (int c = 1; c < kColumns; c++) sum[v] = fma(tile[c][v], splat(inputs[c]), sum[v]);
      }
      TOKENMILL_UNROLL
      for (int v = 0; v < kTileVectors; v++) {
        float* total = sums + token * kStripRows + v * kLanes;
        store(total, load(total) + sum[v]);
      }
    }
  }
}

template <int kFormat>
void multiply_strip(const Strip& arguments) {
  constexpr Format kIs = kFormats[kFormat];
  const Strip strip = arguments;  // a copy, which stores to the sums cannot alias
  const size_t panel_bytes = kIs.panel_bytes(strip.blocks);
  std::memset(strip.sums, 0, strip.tokens * kStripRows * sizeof(float));

  for (int block = 0; block < strip.blocks; block++) {
    const uint8_t* input = strip.input + size_t(block) * strip.tokens * input_format(kIs).block_bytes();
    // Near its end, a stream looks ahead into the next strip, which this thread will most likely take too.
    size_t ahead = kIs.block_offset(block) + kPrefetchBytes;
    if (ahead >= panel_bytes) ahead += (kStripPanels - 1) * panel_bytes;

    for (int p = 0; p < strip.panels; p++) {
      const uint8_t* panel = strip.weights + p * panel_bytes;
      for (int line = 0; line < kIs.block_bytes(); line += 64) __builtin_prefetch(panel + ahead + line, 0, 2);
      _Pragma("GCC unroll 1") for (int row = 0; row < kPanelRows; row += kTileRows) {
        float* sums = strip.sums + p * kPanelRows + row;
        if constexpr (kIs.is_float()) {
          multiply_float_tile<kFormat>(panel, block, row, input, strip.tokens, sums);
        } else {
          multiply_quantized_tile<kFormat>(panel, block, row, input, strip.tokens, sums);
        }
      }
    }
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
