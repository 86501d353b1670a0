// The ops that handle each row by itself.
#pragma once

#include "runtime/op.h"
#include "weights/matrix.h"

namespace tokenmill {

class Embed : public Op {
 public:
  enum class Index { kToken, kPosition, kTokenType };

  Embed(const Matrix& table, Index index, int offset, float scale, const Buffer* residual, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  int index_of(const Step& step, int token) const;

  const Matrix& table_;
  Index index_;
  int offset_;
  float scale_;
  const Buffer* residual_;
  Buffer& output_;
};

class Norm : public Op {
 public:
  // The gain is as long as a group of columns, or as the row.
  Norm(const Buffer& input, int group, bool subtract_mean, float epsilon, std::span<const float> gain,
       std::span<const float> bias, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  void normalize(const Kernels& kernels, const float* from, int first_column, float* to) const;

  const Buffer& input_;
  int group_, gain_length_;
  bool subtract_mean_;
  float epsilon_;
  PaddedVector gain_, bias_;
  Buffer& output_;
};

class Add : public Op {
 public:
  Add(const Buffer& left, const Buffer& right, float scale, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Buffer &left_, &right_;
  float scale_;
  Buffer& output_;
};

class Gate : public Op {
 public:
  // The gate has the input's width, or a single column.
  Gate(const Buffer& gate, const Buffer& input, Activation activation, const Buffer* residual, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Buffer &gate_, &input_;
  Activation activation_;
  const Buffer* residual_;
  Buffer& output_;
};

class ImageRows : public Op {
 public:
  ImageRows(const Buffer* input, int start, bool adds, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Buffer* input_;
  int start_;
  bool adds_;
  Buffer& output_;
};

class SelectColumns : public Op {
 public:
  SelectColumns(const Buffer& input, int start, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Buffer& input_;
  int start_;
  Buffer& output_;
};

class SelectOutputs : public Op {
 public:
  SelectOutputs(const Buffer& input, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Buffer& input_;
  Buffer& output_;
};

}  // namespace tokenmill
