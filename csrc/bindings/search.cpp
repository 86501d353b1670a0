// The scan behind vector search. NumPy has no fast integer product, and would widen the whole matrix first.
// It runs on the caller's thread and leaves the pool to the models. Its sums are exact on every instruction set.
#include "bindings/search.h"

#include <stdexcept>

#include "bindings/arrays.h"
#include "kernels/kernels.h"

namespace tokenmill {
namespace {

void dot_rows(const Array<const int8_t>& codes, const Array<const int16_t>& query, const Array<float>& products) {
  const size_t width = query.size(), rows = products.size();
  if (codes.size() != rows * width) throw std::invalid_argument("the codes are not one row per product");
  present_kernels().front()->dot_rows(codes.data(), rows, width, query.data(), products.data());
}

}  // namespace

void bind_search(nb::module_& module) { module.def("dot_rows", dot_rows, nb::call_guard<nb::gil_scoped_release>()); }

}  // namespace tokenmill
