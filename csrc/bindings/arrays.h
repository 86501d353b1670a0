// NumPy's arrays, as the rest of csrc/ takes them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <span>

namespace tokenmill {

namespace nb = nanobind;

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<T> view(const Array<T>& array) {
  return {array.data(), array.size()};
}

template <class Record, class T>
std::span<const Record> view_as(const Array<const T>& array) {
  return {reinterpret_cast<const Record*>(array.data()), array.nbytes() / sizeof(Record)};
}

}  // namespace tokenmill
