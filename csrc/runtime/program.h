// A recorded list of ops. One call replays it on a batch, and samples from the last op's output or hands it over.
#pragma once

#include <array>
#include <functional>

#include "runtime/kv_cache.h"
#include "runtime/op.h"
#include "runtime/sampling.h"

namespace tokenmill {

// What an op did in the latest step.
struct OpTrace {
  double seconds = 0;
  std::array<float, 8> excerpt{};  // the start of its output's last row
};

class Program {
 public:
  // The pool, the caches and the ops must outlive the program. The caches are those that its ops use.
  Program(const Kernels& kernels, ThreadPool& pool, std::vector<const KvCache*> caches, std::vector<Op*> ops,
          const Buffer& output);
  Program(const Program&) = delete;

  // Samples nothing if the output has no width.
  void run(const Batch& batch, const SamplingMetadata& sampling, const Results& results);
  // Copies the output's rows, unless `rows` is empty.
  void encode(const Batch& batch, std::span<float> rows);

  // One per op, and a last one for sampling or copying.
  const std::vector<OpTrace>& traces() const { return traces_; }
  size_t weight_bytes_read() const { return step_.weight_bytes_read; }
  size_t scratch_bytes() const;

 private:
  void replay(const Batch& batch, const std::function<void()>& deliver);
  void begin_step(const Batch& batch);

  Step step_;
  std::vector<const KvCache*> caches_;
  std::vector<Op*> ops_;
  const Buffer& output_;
  std::vector<Sampler> samplers_;  // per thread
  std::vector<OpTrace> traces_;
};

}  // namespace tokenmill
