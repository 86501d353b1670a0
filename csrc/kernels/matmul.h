// Matrix products, for one token or many.
//
// Quantised weights stand still and the tokens pass by: a tile of one block is unpacked once, and then meets the tokens
// a few at a time, their inputs broadcast four columns at once. The running sums live in L1, not in registers,
// so the token count is an ordinary loop bound. Float weights keep their sums in registers instead. Either way, decode,
// small batches and prefill do the same arithmetic in the same order.
#pragma once

#include "kernels/tiles/matrix_unit.h"

namespace tokenmill::TOKENMILL_ISA {

// Weights are fetched this far ahead into L1 (near) and into L2 (far). Other ways to prefetch gain nothing on Zen 3.
#ifdef __AVX512VNNI__
// Zen 4 decodes 1.4 times as fast for asking L2 first, and does not mind whether that is 4 or 16 KB ahead.
constexpr int kNearBytes = 512, kFarBytes = 16384;
#else
// Tuned on Skylake-SP, which decodes 1.1 times as fast from L1 alone as from L2 alone.
// Fetching through L2, 1 KB ahead or not at all gains nothing there.
constexpr int kNearBytes = 2048, kFarBytes = 0;
#endif

// Reorders the lines of each 16 KB, so that its four pages are fetched side by side. The processor's own prefetcher
// runs ahead in each page that is being read, so Ice Lake multiplies one token 1.09 times as fast this way.
TOKENMILL_INLINE const void* across_pages(const uint8_t* line) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(line), number = address / 64 % 256;
  return reinterpret_cast<const void*>(address / 16384 * 16384 + number % 4 * 4096 + number / 4 * 64);
}

// A stream of weights will soon reach these places, which are at least a block further on.
struct Upcoming {
  const uint8_t *near, *far;

  TOKENMILL_INLINE void fetch(int first, int bytes) const {
    for (int line = first; line < first + bytes; line += 64) {
      if constexpr (kFarBytes > 0) __builtin_prefetch(across_pages(far + line), 0, 2);
      __builtin_prefetch(near + line);
    }
  }
};

constexpr InputFormat input_format(const Format& format) {
  if (format.is_float()) return {true, false, kBlockColumns, 0};
  const float sum_factor = format.has_base() ? 1 : code_offset(format.max_code()) - format.zero;
  return {false, needs_limited_pairs(format.max_code()), format.group, sum_factor};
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

// Has the tile read from L1 where it would fill every register, which leaves the registers to the sums.
template <class Tile>
TOKENMILL_INLINE void set_aside(Tile& tile) {
  if constexpr (kTileFillsRegisters) asm("" : "+m"(tile));
}

template <int kFormat>
TOKENMILL_INLINE void multiply_by_tiles(const uint8_t* panel, const uint32_t* codebook, int block, Upcoming upcoming,
                                        const InputBlock* inputs, int tokens, float* sums) {
  // A share of the fetching goes with each of the first few groups of tokens, where a burst would hold up the
  // arithmetic.
  constexpr int kBytes = kFormats[kFormat].block_bytes(), kShare = (kBytes + 255) / 256 * 64;
  int fetched = 0;
  TOKENMILL_NO_UNROLL
  for (int row = 0; row < kPanelRows; row += kTileVectors * kLanes) {
    Unpacked<kFormat> tile[kTileVectors];
    TOKENMILL_UNROLL
    for (int v = 0; v < kTileVectors; v++) tile[v].read(panel, block, row + v * kLanes, codebook);

    const InputBlock *token = inputs, *end = inputs + tokens;
    float* sum = sums + row;
    if constexpr (MatrixUnit::serves(kFormats[kFormat])) {
      if (tokens >= MatrixUnit::kTokens) {
        upcoming.fetch(fetched, kBytes - fetched);
        fetched = kBytes;
        const int taken = tokens / MatrixUnit::kTokens * MatrixUnit::kTokens;
        MatrixUnit::meet_tokens(tile, token, taken, sum);
        token += taken;
        sum += taken * kStripRows;
      }
    }
    for (; end - token >= kTileTokens; token += kTileTokens, sum += kTileTokens * kStripRows) {
      if (fetched < kBytes) {
        upcoming.fetch(fetched, kShare);
        fetched += kShare;
      }
      set_aside(tile);
      meet_tokens<kTileTokens>(tile, token, sum);
    }
    for (; token < end; token++, sum += kStripRows) {
      set_aside(tile);
      meet_tokens<1>(tile, token, sum);
    }
  }
  upcoming.fetch(fetched, kBytes - fetched);
}

// Setting a tile aside does not pay for kFew tokens or fewer. They meet one vector of rows at a time, in registers.
template <int kFormat, int kFew = kTileFillsRegisters ? kTileTokens - 1 : 0>
TOKENMILL_INLINE void multiply_quantized_block(const uint8_t* panel, const uint32_t* codebook, int block,
                                               Upcoming upcoming, const InputBlock* inputs, int tokens, float* sums) {
  if constexpr (kFew == 0) {
    multiply_by_tiles<kFormat>(panel, codebook, block, upcoming, inputs, tokens, sums);
  } else if (tokens != kFew) {
    multiply_quantized_block<kFormat, kFew - 1>(panel, codebook, block, upcoming, inputs, tokens, sums);
  } else {
    upcoming.fetch(0, kFormats[kFormat].block_bytes());
    TOKENMILL_NO_UNROLL
    for (int row = 0; row < kPanelRows; row += kLanes) {
      Unpacked<kFormat> tile[1];
      tile[0].read(panel, block, row, codebook);
      meet_tokens<kFew>(tile, inputs, sums + row);
    }
  }
}

// Floats need no unpacking, so here it is the sums that stay in registers, for one block. Summing each block apart
// keeps the rounding error small. Takes kTokens tokens at a time, and the rest in ever smaller groups.
template <int kFormat, int kTokens = kRegisters == 32 ? 12 : 6>
TOKENMILL_INLINE void multiply_float_block(const uint8_t* weights, Upcoming upcoming, const float* inputs, int tokens,
                                           float* sums) {
  constexpr int kColumnBytes = kFormats[kFormat].block_bytes() / kBlockColumns;
  // Few tokens take the whole panel at once, to have enough independent sums.
  constexpr int kVectors = kTokens * kPanelRows / kLanes <= kRegisters - 4 ? kPanelRows / kLanes : 2;
  for (; tokens >= kTokens; tokens -= kTokens, inputs += kTokens * kBlockColumns, sums += kTokens * kStripRows) {
    TOKENMILL_NO_UNROLL
    for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
      Floats sum[kTokens][kVectors] = {};
#pragma GCC unroll 4
      for (int c = 0; c < kBlockColumns; c++) {
        // A column at a time: a whole block of floats at once would stall until memory had answered.
        upcoming.fetch(c * kColumnBytes, kColumnBytes);
        Floats column[kVectors];
        TOKENMILL_UNROLL
        for (int v = 0; v < kVectors; v++)
          column[v] = load_floats(kFormats[kFormat].codes, weights, c * kPanelRows + row + v * kLanes);
        TOKENMILL_UNROLL
        for (int t = 0; t < kTokens; t++) {
          const Floats input = splat(inputs[t * kBlockColumns + c]);
          TOKENMILL_UNROLL
          for (int v = 0; v < kVectors; v++) sum[t][v] = fma(column[v], input, sum[t][v]);
        }
      }
      TOKENMILL_UNROLL
      for (int t = 0; t < kTokens; t++) {
        TOKENMILL_UNROLL
        for (int v = 0; v < kVectors; v++) {
          float* total = sums + t * kStripRows + row + v * kLanes;
          store(total, load(total) + sum[t][v]);
        }
      }
    }
  }
  if constexpr (kTokens > 1)
    multiply_float_block<kFormat, (kTokens > 4 ? 4 : kTokens / 2)>(weights, upcoming, inputs, tokens, sums);
}

template <int kFormat>
void multiply_strip(const Strip& arguments) {
  static constexpr Format kIs = kFormats[kFormat];
  constexpr int kInputBytes = input_format(kIs).block_bytes();
  const Strip strip = arguments;  // a copy, which stores to the sums cannot alias
  const size_t panel_bytes = kIs.panel_bytes(strip.blocks);
  std::memset(strip.sums, 0, strip.tokens * kStripRows * sizeof(float));
  const MatrixUnit unit(MatrixUnit::serves(kIs) && strip.tokens >= MatrixUnit::kTokens);

  for (int block = 0; block < strip.blocks; block++) {
    const uint8_t* input = strip.input + size_t(block) * strip.tokens * kInputBytes;
    // Near its end, a stream looks ahead into the next strip, which this thread will most likely take too.
    const auto ahead = [&](int bytes) {
      const size_t offset = kIs.block_offset(block) + (kIs.block_bytes() > bytes ? kIs.block_bytes() : bytes);
      return offset < panel_bytes ? offset : offset + (kStripPanels - 1) * panel_bytes;
    };
    const size_t near = ahead(kNearBytes), far = ahead(kFarBytes);

    for (int p = 0; p < strip.panels; p++) {
      const uint8_t* panel = strip.weights + p * panel_bytes;
      const Upcoming upcoming{panel + near, panel + far};
      // A header lies just before its first block.
      if (block % kIs.header_blocks == 0) upcoming.fetch(-kIs.header_bytes(), kIs.header_bytes());
      float* sums = strip.sums + p * kPanelRows;
      if constexpr (kIs.is_float()) {
        multiply_float_block<kFormat>(panel + kIs.block_offset(block), upcoming, reinterpret_cast<const float*>(input),
                                      strip.tokens, sums);
      } else {
        multiply_quantized_block<kFormat>(panel, strip.codebook, block, upcoming,
                                          reinterpret_cast<const InputBlock*>(input), strip.tokens, sums);
      }
    }
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
