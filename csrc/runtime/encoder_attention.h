// Attention within whole sequences, with no cache. Each task lays out one head's keys and values in its own scratch and
// uses them at once, so they never leave the core and no thread waits for another.
#pragma once

#include "runtime/attention_heads.h"

namespace tokenmill {

class EncoderAttention : public Op {
 public:
  EncoderAttention(const Buffer& query, const Buffer& key, const Buffer& value, int kv_heads, const Scoring& scoring,
                   Buffer& output);
  const Buffer& run(Step& step) override;

 private:
  // Some or all of one sequence's queries.
  struct Part {
    int sequence_start, sequence_tokens;
    int first_token, end_token;
  };

  void plan_parts(const Step& step);
  void attend(const Step& step, const Part& part, int kv_head, int thread) const;

  const Buffer &key_, &value_;
  int kv_heads_;
  KvLayout layout_;
  AttentionHeads heads_;
  std::vector<Part> parts_;
};

}  // namespace tokenmill
