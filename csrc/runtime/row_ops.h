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
  // Normalises groups of columns as long as the gain.
  Norm(const Buffer& input, bool subtract_mean, float epsilon, std::span<const float> gain, std::span<const float> bias,
       Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  void normalize(const Kernels& kernels, const float* from, float* to) const;

  const Buffer& input_;
  int group_;
  bool subtract_mean_;
  float epsilon_;
  PaddedVector gain_, bias_;
  Buffer& output_;
};

class Add : public Op {
 public:
  Add(const Buffer& left, const Buffer& right, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Buffer &left_, &right_;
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
