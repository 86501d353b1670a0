// Each row of int8 codes times one query. NumPy has no fast integer product, and would widen the whole matrix first.
// The scan is bound by memory, so the compiler's baseline vectors serve: with a 16-bit query the loop becomes
// multiply-adds of pairs. It runs on the caller's thread and leaves the pool to the models.
#include "bindings/search.h"

#include <cstdint>
#include <stdexcept>

#include "bindings/arrays.h"

namespace tokenmill {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kPrefetchAhead = 4096;  // the processor's own prefetcher stops at the end of a page

void dot_rows(const Array<const int8_t>& codes, const Array<const int16_t>& query, const Array<float>& products) {
  const size_t width = query.size(), rows = products.size();
  if (codes.size() != rows * width) throw std::invalid_argument("the codes are not one row per product");
  const int16_t* weights = query.data();
  for (size_t row = 0; row < rows; ++row) {
    const int8_t* values = codes.data() + row * width;
    if ((row + 1) * width + kPrefetchAhead <= codes.size()) {
      for (size_t i = 0; i < width; i += kCacheLine) __builtin_prefetch(values + kPrefetchAhead + i);
    }
    int32_t sum = 0;
    for (size_t i = 0; i < width; ++i) sum += int16_t(values[i]) * weights[i];
    products.data()[row] = float(sum);
  }
}

}  // namespace

void bind_search(nb::module_& module) { module.def("dot_rows", dot_rows, nb::call_guard<nb::gil_scoped_release>()); }

}  // namespace tokenmill
