// How one token chooses its experts, as Routing in tokenmill/ops/graph.py describes it.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace tokenmill {

struct ExpertChoice {
  int expert;
  float weight;
  int row;  // The Experts op keeps the token's place among all choices here.
};

struct Routing {
  int top_k;
  bool sigmoid;
  std::vector<float> selection_bias;  // It may be empty.
  int groups, top_groups;
  bool renormalize;
  std::vector<float> scales;  // There is one for each expert.

  int experts() const { return scales.size(); }
  int scratch_floats() const { return 2 * experts() + groups; }

  bool is_valid() const {
    return top_k > 0 && top_k <= experts() && (selection_bias.empty() || selection_bias.size() == scales.size()) &&
           groups > 0 && experts() % groups == 0 && (groups == 1 || experts() >= 2 * groups);
  }

  // Fills in the best choice first. A logit that is not a number leads to valid experts, and to weights that are not.
  void choose(const float* logits, float* scratch, std::span<ExpertChoice> choices) const {
    float *scores = scratch, *merits = scores + experts();
    const bool is_sound = score(logits, scores);
    // Logits rank as their scores do, and do not tie where those are rounded to 0 or 1.
    const bool is_plain = selection_bias.empty() && groups == 1;
    if (!is_plain) weigh_merits(scores, merits, merits + experts());
    keep_best(is_plain ? logits : merits, choices);
    float chosen = 0;
    for (const ExpertChoice& choice : choices) chosen += scores[choice.expert];
    for (ExpertChoice& choice : choices) {
      const float weight = renormalize ? scores[choice.expert] / (chosen + kLeastSum) : scores[choice.expert];
      choice.weight = is_sound ? weight * scales[choice.expert] : NAN;
    }
  }

 private:
  static constexpr float kLeastSum = 1e-20f;  // Sigmoids can all be 0.

  // Gives whether all scores are numbers.
  bool score(const float* logits, float* scores) const {
    const float highest = *std::max_element(logits, logits + experts());
    float all = 0;
    for (int i = 0; i < experts(); i++)
      all += scores[i] = sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - highest);
    if (!sigmoid)
      for (int i = 0; i < experts(); i++) scores[i] /= all;
    return !std::isnan(all);
  }

  void weigh_merits(const float* scores, float* merits, float* group_merits) const {
    for (int i = 0; i < experts(); i++) merits[i] = selection_bias.empty() ? scores[i] : scores[i] + selection_bias[i];
    if (groups == 1) return;
    const int size = experts() / groups;
    for (int group = 0; group < groups; group++) {
      float best = -INFINITY, second = -INFINITY;
      for (float merit : std::span(merits + group * size, size)) {
        second = std::max(second, std::min(best, merit));
        best = std::max(best, merit);
      }
      group_merits[group] = best + second;
    }
    for (int group = 0; group < groups; group++) {
      int better = 0;
      for (int other = 0; other < groups; other++)
        better +=
            other < group ? group_merits[other] >= group_merits[group] : group_merits[other] > group_merits[group];
      if (better >= top_groups) std::fill_n(merits + group * size, size, -INFINITY);
    }
  }

  // This is an insertion sort that keeps only the best.
  void keep_best(const float* merits, std::span<ExpertChoice> choices) const {
    for (int expert = 0; expert < experts(); expert++) {
      int rank = std::min(expert, top_k);
      for (; rank > 0 && merits[expert] > merits[choices[rank - 1].expert]; rank--)
        if (rank < top_k) choices[rank] = choices[rank - 1];
      if (rank < top_k) choices[rank].expert = expert;
    }
  }
};

}  // namespace tokenmill
