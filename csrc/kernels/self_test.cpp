#include "kernels/self_test.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace tokenmill {
namespace {

constexpr int kTokens = 39;  // This takes two passes of a matrix unit, then a tile's tokens, and then single ones.
constexpr int kBlocks = 2;
constexpr int kCodebookWords = 4096;
constexpr int kHeadDim = 64, kQueries = 7;

using Results = std::vector<float>;

// Random bytes make some scales infinite or NaN. Which NaN comes of those may differ.
bool are_same(const Results& left, const Results& right) {
  return std::ranges::equal(left, right, [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); });
}

template <class Element, class Distribution>
std::vector<Element> draw(size_t count, Distribution distribution) {
  std::minstd_rand random(count);
  std::vector<Element> values(count);
  for (Element& value : values) value = distribution(random);
  return values;
}

std::vector<float> random_floats(size_t count) {
  return draw<float>(count, std::uniform_real_distribution<float>(-1, 1));
}

// Both get the trusted kernels' input, whose rounding may be the coarser, so that their products must be equal.
bool same_products(const Kernels& tested, const Kernels& trusted) {
  const std::vector<float> rows = random_floats(kTokens * kBlocks * kBlockColumns);
  // No panel is longer than one of floats, and one buffer of random words serves as any format's.
  const auto words = draw<uint32_t>(kCodebookWords, std::uniform_int_distribution<uint32_t>());
  static_assert(kFormats[0].panel_bytes(kBlocks) <= kCodebookWords * sizeof(uint32_t));
  for (int format = 0; format < kNumFormats; format++) {
    if (kFormats[format].is_float() || first_packed_like(format) != format) continue;
    InputBlock input[kBlocks][kTokens] = {};
    for (int t = 0; t < kTokens; t++)
      trusted.convert_input(trusted.formats[format].input, &rows[t * kBlocks * kBlockColumns], kBlocks * kBlockColumns,
                            reinterpret_cast<uint8_t*>(&input[0][t]), sizeof input[0]);
    const auto product = [&](const Kernels& kernels, int tokens) {
      Results sums(kTokens * kStripRows);
      kernels.formats[format].multiply({reinterpret_cast<const uint8_t*>(words.data()), words.data(), 1, kBlocks,
                                        reinterpret_cast<const uint8_t*>(input), tokens, sums.data()});
      return sums;
    };
    for (int tokens : {1, kTokens})
      if (!are_same(product(tested, tokens), product(trusted, tokens))) return false;
  }
  return true;
}

Results attend(const Kernels& kernels) {
  constexpr KvLayout kLayout{KvType::kQ16, kHeadDim};
  const std::vector<float> rows = random_floats((kBlockTokens + 1) * kHeadDim);
  alignas(64) uint8_t block[kLayout.head_bytes()];
  for (int slot = 0; slot < kBlockTokens; slot++)
    kernels.store_kv(kLayout, &rows[slot * kHeadDim], &rows[(slot + 1) * kHeadDim], slot, block);
  int16_t codes[kQueries][kHeadDim];
  QueryRow queries[kQueries];
  for (int i = 0; i < kQueries; i++)
    queries[i] = {
        kBlockTokens - 1, {0, kBlockTokens}, 0, nullptr, kernels.round_query(&rows[i * kHeadDim], kHeadDim, codes[i])};
  const CachedHead head{kLayout, block, 0, nullptr};
  Results partials(kQueries * partial_floats(kLayout));
  kernels.attend_span({rows.data(), codes[0], queries, kQueries, 0, 0, head}, 0, {head, {0, kBlockTokens}},
                      partials.data());
  return partials;
}

}  // namespace

bool same_results(const Kernels& tested, const Kernels& trusted) {
  return same_products(tested, trusted) && are_same(attend(tested), attend(trusted));
}

}  // namespace tokenmill
