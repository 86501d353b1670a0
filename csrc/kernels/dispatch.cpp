// Chooses among the instruction sets at run time.
#include <stdexcept>
#include <string>
#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "kernels/self_test.h"

namespace tokenmill {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_vnni { extern const Kernels kKernels; }
namespace amx { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace i8mm { extern const Kernels kKernels; }
// clang-format on

namespace {

struct InstructionSet {
  const Kernels& kernels;
  bool is_present;
  const Kernels* held_to = nullptr;  // A set that has never run on its hardware must give the same results as this.
};

#if defined(__x86_64__)
// Older compilers cannot ask about the newer features by name.
[[maybe_unused]] bool has_cpuid_bit(int subleaf, int word, int bit) {
  unsigned words[4] = {};  // These are EAX to EDX.
  return __get_cpuid_count(7, subleaf, words, words + 1, words + 2, words + 3) && (words[word] >> bit & 1);
}

// Linux saves the unit's registers only for a process that has asked for that.
[[maybe_unused]] bool may_use_amx() {
#if defined(__linux__)
  constexpr int kTile = 24, kInt8 = 25, kRequestPermission = 0x1023, kTileData = 18;
  return has_cpuid_bit(0, 3, kTile) && has_cpuid_bit(0, 3, kInt8) &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#elif defined(__aarch64__) && defined(__linux__)
bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
[[maybe_unused]] bool has_i8mm() { return getauxval(AT_HWCAP2) & 1 << 13; }
#elif defined(__aarch64__) && defined(__APPLE__)
bool has_dot_products() { return true; }
[[maybe_unused]] bool has_i8mm() {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, nullptr, 0) == 0 && value;
}
#endif

// Lists the sets of this build, the fastest first. The build leaves out those that its compiler does not know.
std::vector<InstructionSet> find_instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 has F16C too, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_avx512_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
#ifdef TOKENMILL_BUILT_amx
  sets.push_back({amx::kKernels, has_avx512_vnni && may_use_amx(), &avx512_vnni::kKernels});
#endif
  sets.push_back({avx512_vnni::kKernels, has_avx512_vnni});
  sets.push_back({avx512::kKernels, has_avx512});
#ifdef TOKENMILL_BUILT_avx_vnni
  constexpr int kAvxVnni = 4;
  sets.push_back({avx_vnni::kKernels, has_avx2 && has_cpuid_bit(1, 0, kAvxVnni), &avx2::kKernels});
#endif
  sets.push_back({avx2::kKernels, has_avx2});
#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#ifdef TOKENMILL_BUILT_i8mm
  sets.push_back({i8mm::kKernels, has_dot_products() && has_i8mm(), &neon::kKernels});
#endif
  sets.push_back({neon::kKernels, has_dot_products()});
#endif
  sets.push_back({portable::kKernels, true});
  return sets;
}

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = find_instruction_sets();
  return sets;
}

const InstructionSet& find_set(std::string_view name) {
  for (const InstructionSet& set : instruction_sets())
    if (name == set.kernels.name) return set;
  throw std::invalid_argument("this build has no kernels for " + std::string(name));
}

}  // namespace

bool passes_self_test(std::string_view name) {
  const InstructionSet& set = find_set(name);
  return !set.held_to || same_results(set.kernels, *set.held_to);
}

std::vector<const Kernels*> present_kernels() {
  std::vector<const Kernels*> found;
  for (const InstructionSet& set : instruction_sets())
    if (set.is_present) found.push_back(&set.kernels);
  return found;
}

const Kernels& find_kernels(std::string_view name) { return find_set(name).kernels; }

}  // namespace tokenmill
