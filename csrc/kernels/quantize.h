// Makes our weight formats from floats, at load. Each lane works on its own row, so the search has no horizontal step.
#pragma once

#include "kernels/unpack.h"

namespace tokenmill::TOKENMILL_ISA {

inline void widen(Codes type, const uint8_t* stored, int count, float* out) {
  const int whole = count / kLanes * kLanes, element_bytes = type == Codes::kF32 ? 4 : 2;
  for (int i = 0; i < whole; i += kLanes) store(out + i, load_floats(type, stored, i));
  if (whole == count) return;
  uint8_t tail[sizeof(Floats)] = {};
  std::memcpy(tail, stored + whole * element_bytes, (count - whole) * element_bytes);
  const Floats last = load_floats(type, tail, 0);
  std::memcpy(out + whole, &last, (count - whole) * sizeof(float));
}

// `count` is a multiple of 32.
inline void narrow(Codes type, const float* values, int count, uint8_t* out) {
  if (type == Codes::kF32) {
    std::memcpy(out, values, count * sizeof(float));
  } else if (type == Codes::kF16) {
    for (int i = 0; i < count; i += kLanes) store_halves(out + 2 * i, load(values + i));
  } else {
    for (int i = 0; i < count; i++) {
      const uint32_t bits = load<uint32_t>(values + i);
      store(out + 2 * i, uint16_t(values[i] == values[i] ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0));
    }
  }
}

inline void transpose_block(const float* __restrict rows, int stride, float* __restrict tile) {
  // Interleaving the two halves of an array moves the top bit of each index to the bottom; five times swaps row and
  // column. Compilers turn this loop into shuffles, which they do not manage with the obvious one.
  constexpr int kCount = kPanelRows * kBlockColumns;
  alignas(64) float other[kCount];
  for (int row = 0; row < kPanelRows; row++)
    std::memcpy(other + row * kBlockColumns, rows + row * stride, kBlockColumns * sizeof(float));
  const auto interleave = [](const float* __restrict from, float* __restrict to) {
    for (int i = 0; i < kCount / 2; i++) {
      to[2 * i] = from[i];
      to[2 * i + 1] = from[kCount / 2 + i];
    }
  };
  for (int round = 0; round < 5; round++) round % 2 ? interleave(tile, other) : interleave(other, tile);
}

// Quantises kLanes rows of one block, weighing each column's error by its importance.
class BlockQuantizer {
 public:
  BlockQuantizer(const Format& format, const float* tile, const float* importance, int row)
      : max_code_(format.max_code()), importance_(importance), row_(row) {
    for (int c = 0; c < kBlockColumns; c++) {
      columns_[c] = load(tile + c * kPanelRows + row);
      low_ = min(low_, columns_[c]);
      high_ = max(high_, columns_[c]);
      peak_ = max_magnitude(peak_, columns_[c]);
    }
  }

  // At 8 bits a search gains nothing worth its time at start-up.
  void write_symmetric(LooseBlock& out) const {
    store_halves(&out.fields[0][row_], Floats(peak_) / 127.0f);
    const Floats scale = load_halves(&out.fields[0][row_]);
    write_codes(scale > 0.0f ? 1.0f / scale : Floats{}, splat(128), out);
  }

  // Starts from several ranges around min-max. From each, least squares finds the scale and base that suit the codes
  // it gave, and the best storable result wins.
  void write_compact(LooseBlock& out) const {
    Words best{};
    Floats best_error = splat(kInfinity);
    const auto consider = [&](Words field) {
      const Floats error = squared_error(field);
      best = error < best_error ? field : best;
      best_error = min(error, best_error);
    };
    const Floats step = (high_ - low_) / max_code_;
    constexpr float kTrims[] = {-0.6f, -0.2f, 0.2f, 0.6f};  // in steps, off each end of the range
    for (float low_trim : kTrims)
      for (float high_trim : kTrims) {
        const Floats low = low_ + low_trim * step, high = high_ - high_trim * step;
        consider(refit(encode((high - low) / max_code_, low)));
      }
    for (int round = 0; round < 2; round++) consider(refit(best));
    // The rounded scale may miss where a neighbour would hit, above all in blocks too flat for least squares.
    for (float stretch : {1.0f, 1.04f, 1.08f}) consider(encode(step * stretch, low_));

    for (int lane = 0; lane < kLanes; lane++) out.fields[0][row_ + lane] = best[lane];
    write_codes(1.0f / scale_of(best), zero_of(best), out);
  }

 private:
  static constexpr int kZeros = 1 << kCompactZeroBits;

  static Floats scale_of(Words field) {
    return Floats((field >> kCompactZeroBits << kCompactScaleShift) + kCompactScaleOrigin);
  }
  Floats zero_of(Words field) const { return to_floats(Ints(field & (kZeros - 1))) * (max_code_ / kZeros); }

  // Finds the nearest compact field. Rounding the scale stretches the levels around their middle, not around one end.
  Words encode(Floats scale, Floats base) const {
    const Floats storable = min(max(scale, splat(0x1p-24f)), splat(0x1.Fp7f));
    const Words field = (Words(storable) - kCompactScaleOrigin + (1 << (kCompactScaleShift - 1))) >>
                        kCompactScaleShift << kCompactZeroBits;
    const Floats middle = fma(scale, splat(max_code_ / 2), base);
    const Floats zero = (0.5f - middle / (scale_of(field) * max_code_)) * float(kZeros);
    return field | Words(round_to_ints(min(max(zero, Floats{}), splat(kZeros - 1))));
  }

  TOKENMILL_INLINE Ints code(int column, Floats inverse, Floats zero) const {
    return round_to_ints(min(max(fma(columns_[column], inverse, zero), Floats{}), splat(max_code_)));
  }

  Floats squared_error(Words field) const {
    const Floats scale = scale_of(field), inverse = 1.0f / scale, zero = zero_of(field), base = -scale * zero;
    Floats sum{};
    for (int c = 0; c < kBlockColumns; c++) {
      const Floats error = fma(to_floats(code(c, inverse, zero)), scale, base) - columns_[c];
      sum = fma(error * importance_[c], error, sum);
    }
    return sum;
  }

  Words refit(Words field) const {
    const Floats inverse = 1.0f / scale_of(field), zero = zero_of(field);
    Floats total{}, sum_q{}, sum_qq{}, sum_w{}, sum_qw{};
    for (int c = 0; c < kBlockColumns; c++) {
      const Floats q = to_floats(code(c, inverse, zero)), weighted = q * importance_[c];
      total += importance_[c];
      sum_q += weighted;
      sum_qq = fma(weighted, q, sum_qq);
      sum_w = fma(columns_[c], splat(importance_[c]), sum_w);
      sum_qw = fma(weighted, columns_[c], sum_qw);
    }
    const Floats spread = total * sum_qq - sum_q * sum_q;
    const Floats scale = (total * sum_qw - sum_q * sum_w) / spread;
    return spread > 0.0f ? encode(scale, (sum_w - scale * sum_q) / total) : field;
  }

  void write_codes(Floats inverse, Floats zero, LooseBlock& out) const {
    for (int quad = 0; quad < kQuads; quad++) {
      Words bytes{};
      for (int i = 0; i < 4; i++) bytes |= Words(code(4 * quad + i, inverse, zero)) << 8 * i;
      store(&out.quads[quad][row_], bytes);
    }
  }

  Floats columns_[kBlockColumns];
  Floats low_{}, high_{};  // the range always holds zero, as a compact field requires
  Ints peak_{};
  float max_code_;
  const float* importance_;
  int row_;
};

inline void quantize_block(const Format& format, const float* tile, const float* importance, LooseBlock& out) {
  for (int row = 0; row < kPanelRows; row += kLanes) {
    const BlockQuantizer quantizer(format, tile, importance, row);
    format.scaling == Scaling::kCompact ? quantizer.write_compact(out) : quantizer.write_symmetric(out);
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
