// The ops that handle each row by itself.
#pragma once

#include "runtime/op.h"
#include "weights/matrix.h"

namespace tokenmill {

class Embed : public Op {
 public:
  Embed(const Matrix& table, bool by_position, const Buffer* residual, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Matrix& table_;
  bool by_position_;
  const Buffer* residual_;
  Buffer& output_;
};

class Norm : public Op {
 public:
  Norm(const Buffer& input, bool subtract_mean, float epsilon, std::span<const float> gain, std::span<const float> bias,
       Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Buffer& input_;
  bool subtract_mean_;
  float epsilon_;
  PaddedVector gain_, bias_;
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
