// The ops that treat each head of a row by itself, which latent attention needs.
#pragma once

#include "runtime/product.h"

namespace tokenmill {

// Every head has a matrix of its own. The heads are laid out as rows, so that all products run as one set of tasks.
class HeadLinear : public Op {
 public:
  // `heads` and `results` are room for a row per head and token, and may be shared with other layers.
  HeadLinear(const Buffer& input, const std::vector<const Matrix*>& matrices, Buffer& heads, Buffer& results,
             Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Buffer& input_;
  Buffer &heads_, &results_, &output_;
  std::vector<Product> products_;
  std::vector<Product*> all_products_;
};

class JoinHeads : public Op {
 public:
  JoinHeads(const Buffer& first, const Buffer& second, int heads, Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  const Buffer &first_, &second_;
  int heads_;
  Buffer& output_;
};

}  // namespace tokenmill
