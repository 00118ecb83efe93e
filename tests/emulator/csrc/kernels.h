// The few ATen operators that the fallback cannot serve.
#pragma once

#include <ATen/ops/_has_compatible_shallow_copy_type_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/native_dropout_native.h>

#include "alias.h"

namespace emulated_npu {

// The one operator that may mix devices.
inline at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool /*non_blocking*/) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  host_alias(target).copy_(host_alias(source));
  return target;
}

// On Ascend, a plain cast to float64 gives float32. DeepSpeed relies on it when it reduces gradient norms.
inline at::Tensor to_copy(const at::Tensor& self, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                          std::optional<at::Device> device, std::optional<bool> pin_memory, bool non_blocking,
                          std::optional<at::MemoryFormat> memory_format) {
  if (dtype == at::kDouble && self.scalar_type() != at::kDouble && !layout && !device) {
    TORCH_WARN_ONCE("The device does not support double: the cast gives float instead.");
    dtype = at::kFloat;
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, memory_format);
}

// This has no generator argument. Its CPU kernel, run on the npu tensor itself, draws from the device's generator.
inline std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double p, std::optional<bool> train) {
  return at::native::native_dropout_cpu(input, p, train);
}

inline void record_stream(at::Tensor&, at::Stream) {}

// Lets `module.to("npu")` keep its Parameter objects, which an optimizer may already hold.
inline bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && (tensor.is_cpu() || on_npu(tensor));
  };
  return (is_dense(self) && is_dense(from)) || at::native::_has_compatible_shallow_copy_type(self, from);
}

}  // namespace emulated_npu
