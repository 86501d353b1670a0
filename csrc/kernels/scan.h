// Each row of int8 codes times one query, for vector search.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill::TOKENMILL_ISA {

// Integer sums have no order to keep, so the compiler chooses the vectors. A 16-bit query gives multiply-adds of pairs.
inline void dot_rows(const int8_t* codes, size_t rows, size_t width, const int16_t* query, float* products) {
  constexpr size_t kAhead = 4096;  // the processor's own prefetcher stops at the end of a page
  for (size_t row = 0; row < rows; row++, codes += width) {
    for (size_t line = 0; line < width; line += 64) __builtin_prefetch(codes + kAhead + line);
    int32_t sum = 0;
    for (size_t i = 0; i < width; i++) sum += int16_t(codes[i]) * query[i];
    products[row] = float(sum);
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
