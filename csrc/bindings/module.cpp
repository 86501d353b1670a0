// The module tokenmill._native; _native.pyi documents it. Objects here only refer to each other and to NumPy's
// memory: tokenmill.backends.cpu owns them all and keeps them alive together.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "bindings/arrays.h"
#include "bindings/ops.h"
#include "bindings/search.h"
#include "runtime/program.h"
#include "runtime/rendezvous.h"
#include "runtime/state_pool.h"
#include "weights/matrix.h"

namespace tokenmill {
namespace {

using Indices = Array<const int32_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Task>
double seconds_for(ThreadPool& pool, int count, const Task& task) {
  const auto reservation = pool.reserve();
  const auto start = std::chrono::steady_clock::now();
  pool.for_each(count, task);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double read_bandwidth(std::string_view isa, ThreadPool& pool, const Array<const uint8_t>& memory) {
  const Kernels& kernels = find_kernels(isa);
  const int pieces = 8 * pool.size();
  const size_t piece = memory.size() / pieces / 64 * 64;
  const auto seconds = [&](bool prefetch) {
    return seconds_for(pool, pieces,
                       [&](int index, int) { kernels.checksum(memory.data() + index * piece, piece, prefetch); });
  };
  return memory.size() / std::min(seconds(true), seconds(false));
}

double int8_peak(std::string_view isa, ThreadPool& pool) {
  constexpr int kRounds = 50'000;
  const Kernels& kernels = find_kernels(isa);
  const std::vector<int8_t> inputs(kBlockColumns, 1);
  std::atomic<int64_t> products = 0;
  const double seconds = seconds_for(
      pool, 16 * pool.size(), [&](int, int) { products += kernels.multiply_bytes(inputs.data(), kRounds).products; });
  return products / seconds;
}

void bind_machine(nb::module_& module) {
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const Kernels* kernels : present_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("passes_self_test", passes_self_test);
  module.def(
      "meet",
      [](Array<uint64_t> arrivals, int group_size) {
        require(arrivals.size() == 1 && group_size > 0, "a meeting needs one counter and some ranks");
        meet(arrivals.data(), group_size);
      },
      WithoutGil());
  nb::class_<ThreadPool>(module, "ThreadPool", nb::is_weak_referenceable()).def(nb::init<int>());
  module.def("read_bandwidth", read_bandwidth, WithoutGil());
  module.def("int8_peak", int8_peak, WithoutGil());
}

void bind_weights(nb::module_& module) {
  module.attr("PANEL_ROWS") = kPanelRows;
  module.def("packed_bytes", &Matrix::packed_bytes);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__",
           [](Matrix* self, std::string_view isa, std::string_view format, int rows, int columns,
              const Array<uint8_t>& memory, const Array<const uint32_t>& codebook) {
             new (self) Matrix(find_kernels(isa), format, rows, columns, view(memory), view(codebook));
           })
      .def(
          "load_floats",
          [](Matrix& self, int first_row, const Array<const uint8_t>& stored, std::string_view stored_type,
             const Array<const float>& importance, double delta_ratio) {
            self.load_floats(first_row, view(stored), stored_type, view(importance), delta_ratio);
          },
          WithoutGil())
      .def(
          "load_blocks",
          [](Matrix& self, int first_row, const Array<const uint8_t>& stored) {
            require(stored.ndim() == 3, "blocks must come as [rows, blocks, bytes]");
            self.load_blocks(first_row,
                             {stored.data(), int(stored.shape(0)), int(stored.shape(1)), int(stored.shape(2))});
          },
          WithoutGil())
      .def("save_outliers",
           [](const Matrix& self) {
             const std::vector<uint32_t> words = self.save_outliers();
             return nb::bytes(words.data(), words.size() * sizeof(uint32_t));
           })
      .def("load_outliers",
           [](Matrix& self, const Array<const uint8_t>& saved) { return self.load_outliers(view(saved)); })
      .def_prop_ro("outlier_bytes", &Matrix::outlier_bytes);
}

void bind_cache(nb::module_& module) {
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  nb::enum_<KvType>(module, "KvType")
      .value("F32", KvType::kF32)
      .value("F16", KvType::kF16)
      .value("Q16", KvType::kQ16)
      .value("Q8", KvType::kQ8);
  module.def("kv_head_bytes", [](KvType type, int head_dim) { return KvLayout{type, head_dim}.head_bytes(); });
  nb::class_<StatePool>(module, "StatePool")
      .def("__init__", [](StatePool* self, int group, const Array<uint8_t>& pool) {
        require(pool.ndim() == 2, "a pool has two axes");
        new (self) StatePool(group, pool.data(), pool.shape(0), pool.shape(1));
      });
  nb::class_<KvCache>(module, "KvCache")
      .def("__init__", [](KvCache* self, KvType type, int group, int layers, int kv_heads, int head_dim, int window,
                          const Array<uint8_t>& pool) {
        const KvLayout layout{type, head_dim};
        require(pool.ndim() == 2 && pool.shape(1) >= size_t(layers) * kv_heads * layout.head_bytes(),
                "the pool's blocks are too small");
        new (self) KvCache{layout, group, layers, kv_heads, window, pool.data(), int(pool.shape(0)), pool.shape(1)};
      });
}

// An encoder's table has one axis, and is the first group's row.
BlockTable table_of(const Indices& table) { return {view(table), table.shape(table.ndim() - 1)}; }

void run_program(Program& program, const Indices& token_ids, const Indices& chunks, const Indices& block_table,
                 const Indices& output_rows, const Indices& sources, const Indices& states, const Indices& image_rows,
                 const Array<const float>& features, const Indices& coordinates, const Indices& lookahead,
                 const Array<const uint8_t>& rows, const Array<const uint8_t>& adjustments,
                 const Indices& masked_outputs, const Array<const uint32_t>& masks, const Array<int32_t>& tokens,
                 const Array<float>& logprobs, const Array<int32_t>& candidate_ids,
                 const Array<float>& candidate_logits, const Array<float>& candidate_logprobs,
                 const Array<int32_t>& top_ids, const Array<float>& top_logprobs, const Array<float>& logits) {
  program.run({view(token_ids),
               view_as<Chunk>(chunks),
               table_of(block_table),
               view(output_rows),
               view_as<Source>(sources),
               {},
               view_as<StateSlot>(states),
               {view(image_rows), view(features), view(coordinates), view(lookahead)}},
              {view_as<SamplingRow>(rows), view_as<Adjustment>(adjustments), view(masked_outputs), view(masks)},
              {view(tokens), view(logprobs), view(candidate_ids), view(candidate_logits), view(candidate_logprobs),
               view(top_ids), view(top_logprobs), view(logits)});
}

void encode(Program& program, const Indices& token_ids, const Indices& chunks, const Indices& block_table,
            const Indices& output_rows, const Indices& token_types, const Indices& image_rows,
            const Array<const float>& features, const Indices& coordinates, const Indices& lookahead,
            const Array<float>& rows) {
  program.encode({view(token_ids),
                  view_as<Chunk>(chunks),
                  table_of(block_table),
                  view(output_rows),
                  {},
                  view(token_types),
                  {},
                  {view(image_rows), view(features), view(coordinates), view(lookahead)}},
                 view(rows));
}

void bind_program(nb::module_& module) {
  nb::class_<OpTrace>(module, "OpTrace").def_ro("seconds", &OpTrace::seconds).def_ro("excerpt", &OpTrace::excerpt);
  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, std::string_view isa, ThreadPool& pool, std::vector<const KvCache*> caches,
              std::vector<Op*> ops, const Buffer& output) {
             new (self) Program(find_kernels(isa), pool, std::move(caches), std::move(ops), output);
           })
      .def("run", run_program, WithoutGil())
      .def("encode", encode, WithoutGil())
      .def_prop_ro("weight_bytes_read", &Program::weight_bytes_read)
      .def("traces", &Program::traces, nb::rv_policy::copy)
      .def_prop_ro("scratch_bytes", &Program::scratch_bytes);
}

}  // namespace
}  // namespace tokenmill

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // a model that is still loaded at exit is no leak
  tokenmill::bind_machine(module);
  tokenmill::bind_weights(module);
  tokenmill::bind_cache(module);
  tokenmill::bind_ops(module);
  tokenmill::bind_program(module);
  tokenmill::bind_search(module);
}
