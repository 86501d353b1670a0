// The one op that is written in Python: it hands its buffers to a function, as NumPy arrays.
#pragma once

#include <utility>
#include <vector>

#include "bindings/arrays.h"
#include "runtime/op.h"

namespace tokenmill {

class Collective : public Op {
 public:
  Collective(std::vector<Buffer*> inputs, nb::callable handler, bool selected, std::vector<Buffer*> outputs)
      : inputs_(std::move(inputs)), outputs_(std::move(outputs)), handler_(std::move(handler)), selected_(selected) {
    require(!inputs_.empty() || !outputs_.empty(), "a collective needs an input or an output");
  }

  const Buffer& run(Step& step) override {
    for (Buffer* output : outputs_) output->resize(selected_ ? step.batch.output_rows.size() : step.positions.size());
    // The handler may wait for another program, which may need the same threads.
    step.reservation->unlock();
    {
      const nb::gil_scoped_acquire gil;
      handler_(arrays_of(inputs_), arrays_of(outputs_));
    }
    step.reservation->lock();
    return *(outputs_.empty() ? inputs_ : outputs_).front();
  }

 private:
  static nb::list arrays_of(const std::vector<Buffer*>& buffers) {
    static float nothing;  // a buffer that has never had rows has no memory to point to
    nb::list arrays;
    for (const Buffer* buffer : buffers) {
      const size_t rows = buffer->rows(), width = buffer->width();
      nb::ndarray<nb::numpy, float> array(rows ? buffer->row(0) : &nothing, {rows, width}, {}, {buffer->stride(), 1});
      arrays.append(array.cast(nb::rv_policy::reference));
    }
    return arrays;
  }

  std::vector<Buffer*> inputs_, outputs_;
  nb::callable handler_;
  bool selected_;
};

}  // namespace tokenmill
