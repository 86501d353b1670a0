#include "bindings/ops.h"

#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "bindings/collective.h"
#include "runtime/attention.h"
#include "runtime/convolution.h"
#include "runtime/encoder_attention.h"
#include "runtime/experts.h"
#include "runtime/head_ops.h"
#include "runtime/linear.h"
#include "runtime/recurrence.h"
#include "runtime/row_ops.h"

namespace tokenmill {
namespace {

using Vector = Array<const float>;
constexpr auto any = nb::arg();
constexpr auto optional = nb::arg().none();

std::vector<std::span<const float>> views_of(const std::vector<Vector>& vectors) {
  std::vector<std::span<const float>> views;
  for (const Vector& vector : vectors) views.push_back(view(vector));
  return views;
}

void bind_row_ops(nb::module_& module) {
  nb::enum_<Embed::Index>(module, "Index")
      .value("token", Embed::Index::kToken)
      .value("position", Embed::Index::kPosition)
      .value("token_type", Embed::Index::kTokenType);
  nb::class_<Embed, Op>(module, "Embed")
      .def(nb::init<const Matrix&, Embed::Index, int, float, const Buffer*, Buffer&>(), any, any, any, any, optional,
           any);
  nb::class_<ImageRows, Op>(module, "ImageRows")
      .def(nb::init<const Buffer*, int, bool, Buffer&>(), optional, any, any, any);
  nb::class_<Norm, Op>(module, "Norm")
      .def("__init__", [](Norm* self, const Buffer& input, int group, bool subtract_mean, float epsilon,
                          const Vector& gain, const Vector& bias, Buffer& output) {
        new (self) Norm(input, group, subtract_mean, epsilon, view(gain), view(bias), output);
      });
  nb::class_<Add, Op>(module, "Add").def(nb::init<const Buffer&, const Buffer&, float, Buffer&>());
  nb::class_<Gate, Op>(module, "Gate")
      .def(nb::init<const Buffer&, const Buffer&, Activation, const Buffer*, Buffer&>(), any, any, any, optional, any);
  nb::class_<SelectColumns, Op>(module, "SelectColumns").def(nb::init<const Buffer&, int, Buffer&>());
  nb::class_<JoinHeads, Op>(module, "JoinHeads").def(nb::init<const Buffer&, const Buffer&, int, Buffer&>());
  nb::class_<SelectOutputs, Op>(module, "SelectOutputs").def(nb::init<const Buffer&, Buffer&>());
}

void bind_products(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("relu2", Activation::kRelu2)
      .value("sigmoid", Activation::kSigmoid)
      .value("clamped_swiglu", Activation::kClampedSwiglu);
  nb::class_<Finish>(module, "Finish").def(nb::init<Activation, float, float>());
  nb::class_<Linear, Op>(module, "Linear")
      .def(
          "__init__",
          [](Linear* self, const Buffer& input, const std::vector<const Matrix*>& matrices,
             const std::vector<Vector>& biases, Finish finish, bool gated, const Buffer* residual,
             const std::vector<Buffer*>& outputs) {
            new (self) Linear(input, matrices, views_of(biases), finish, gated, residual, outputs);
          },
          any, any, any, any, any, optional, any);
  nb::class_<HeadLinear, Op>(module, "HeadLinear")
      .def(nb::init<const Buffer&, const std::vector<const Matrix*>&, Buffer&, Buffer&, Buffer&>());
  nb::class_<Routing>(module, "Routing")
      .def(nb::init<int, bool, std::vector<float>, int, int, bool, std::vector<float>>());
  nb::class_<Experts, Op>(module, "Experts")
      .def(
          "__init__",
          [](Experts* self, const Buffer& input, const Buffer& logits, const std::vector<const Matrix*>& matrices,
             const std::vector<Vector>& biases, Activation activation, const Routing& routing, const Buffer* residual,
             Buffer& inner, Buffer& results, Buffer& output) {
            new (self) Experts(input, logits, matrices, views_of(biases), activation, routing, residual, inner, results,
                               output);
          },
          any, any, any, any, any, any, optional, any, any, any);
}

void bind_recurrent_ops(nb::module_& module) {
  nb::class_<Convolution, Op>(module, "Convolution")
      .def("__init__", [](Convolution* self, const Buffer& input, const Vector& kernel, const Vector& bias,
                          Activation activation, StatePool& states, size_t offset, Buffer& output) {
        new (self) Convolution(input, view(kernel), view(bias), activation, states, offset, output);
      });
  nb::class_<Recurrence, Op>(module, "Recurrence")
      .def("__init__", [](Recurrence* self, const std::vector<const Buffer*>& inputs, int key_dim,
                          std::vector<int> key_heads, const Vector& decay, const Vector& step_bias, const Vector& skip,
                          StatePool& states, size_t offset, Buffer& output) {
        new (self) Recurrence(inputs, key_dim, std::move(key_heads), view(decay), view(step_bias), view(skip), states,
                              offset, output);
      });
}

void bind_attention(nb::module_& module) {
  nb::class_<Rotary>(module, "Rotary")
      .def("__init__",
           [](Rotary* self, const Vector& frequencies, bool adjacent, float magnitude, std::vector<int> axes) {
             new (self) Rotary(view(frequencies), adjacent, magnitude, std::move(axes));
           });
  nb::class_<Scoring>(module, "Scoring")
      .def(nb::init<float, Rotary*, float, int, bool, std::vector<float>, std::vector<float>, std::vector<float>, float,
                    int>(),
           any, optional, any, any, any, any, any, any, any, any);
  nb::class_<StoreKeys, Op>(module, "StoreKeys")
      .def(nb::init<const Buffer&, const Buffer&, const KvCache&, int, Rotary*>(), any, any, any, any, optional);
  nb::class_<CachedAttention, Op>(module, "CachedAttention")
      .def(nb::init<const Buffer&, const KvCache&, int, bool, const Scoring&, Buffer&>());
  nb::class_<CausalAttention, Op>(module, "CausalAttention")
      .def(nb::init<const Buffer&, const Buffer&, const Buffer&, const KvCache&, int, const Scoring&, Buffer&>());
  nb::class_<EncoderAttention, Op>(module, "EncoderAttention")
      .def(nb::init<const Buffer&, const Buffer&, const Buffer&, int, const Scoring&, Buffer&>());
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer").def(nb::init<int>()).def_prop_ro("nbytes", &Buffer::bytes);
  nb::class_<Op>(module, "Op");
  nb::class_<Collective, Op>(module, "Collective")
      .def(nb::init<std::vector<Buffer*>, nb::callable, bool, std::vector<Buffer*>>());
  bind_row_ops(module);
  bind_products(module);
  bind_recurrent_ops(module);
  bind_attention(module);
}

}  // namespace tokenmill
