// Memory that a step reuses. It grows to the largest step seen and then stays.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <span>

#include "weights/format.h"

namespace tokenmill {

class Scratch {
 public:
  // Room for `count` elements, aligned to a cache line. Growing forgets the contents.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) {
      memory_.reset();
      bytes_ = 0;
      memory_.reset(new Line[(count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line)]());
      bytes_ = count * sizeof(T);
    }
    return data<T>();
  }

  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(memory_.get());
  }
  size_t bytes() const { return bytes_; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> memory_;
  size_t bytes_ = 0;
};

// Float rows between two ops, padded as the kernels require.
class Buffer {
 public:
  explicit Buffer(int width) : width_(width) {}

  void resize(int rows) {
    memory_.reserve<float>(size_t(rows) * stride());
    rows_ = rows;
  }

  int width() const { return width_; }
  int stride() const { return round_up(width_, kBlockColumns); }
  int rows() const { return rows_; }
  float* row(int index) const { return memory_.data<float>() + size_t(index) * stride(); }
  size_t bytes() const { return memory_.bytes(); }

 private:
  Scratch memory_;
  int width_, rows_ = 0;
};

// A gain or a bias, padded likewise. Its data is null if it has no values.
class PaddedVector {
 public:
  explicit PaddedVector(std::span<const float> values) {
    if (values.empty()) return;
    std::copy(values.begin(), values.end(), memory_.reserve<float>(round_up(values.size(), kBlockColumns)));
  }
  const float* data() const { return memory_.data<float>(); }

 private:
  Scratch memory_;
};

}  // namespace tokenmill
