// The table of kernels for the instruction set that TOKENMILL_ISA names. The build compiles this file once for each.
#include <utility>

#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/finish.h"
#include "kernels/kv_store.h"
#include "kernels/matmul.h"
#include "kernels/probes.h"
#include "kernels/quantize.h"
#include "kernels/recurrence.h"
#include "kernels/scan.h"

#define TOKENMILL_QUOTE(name) #name
#define TOKENMILL_NAME(name) TOKENMILL_QUOTE(name)

namespace tokenmill::TOKENMILL_ISA {

template <int... kFormat>
constexpr Kernels make_kernels(std::integer_sequence<int, kFormat...>) {
  return {
      .name = TOKENMILL_NAME(TOKENMILL_ISA),
      .formats = {{input_format(kFormats[kFormat]), multiply_strip<first_packed_like(kFormat)>,
                   read_row<first_packed_like(kFormat)>}...},
      .convert_input = convert_input,
      .finish_strip = finish_strip,
      .add = add,
      .normalize = normalize,
      .store_kv = store_kv,
      .round_query = round_for_scoring,
      .attend_span = attend_span,
      .merge_partial = merge_partial,
      .convolve = convolve,
      .recall_state = recall_state,
      .update_state = update_state,
      .finite_max = finite_max,
      .exponentiate = exponentiate,
      .dot_rows = dot_rows,
      .widen = widen,
      .narrow = narrow,
      .transpose_block = transpose_block,
      .quantize_block = quantize_block,
      .checksum = checksum,
      .multiply_bytes = multiply_bytes,
  };
}

// Built by the compiler: no instruction of this set may run before the processor is known to have it.
extern constinit const Kernels kKernels = make_kernels(std::make_integer_sequence<int, kNumFormats>());

}  // namespace tokenmill::TOKENMILL_ISA
