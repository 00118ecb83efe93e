// Registers the emulated device with torch. This is the only translation unit, as torch's headers are slow to compile.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "fallback.h"
#include "hooks.h"
#include "kernels.h"

namespace emulated_npu {

C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

static torch::CppFunction host_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&run_on_host>();
}

// A composite kernel outranks a backend's fallback, so whatever has a CPU kernel is bound to the fallback by name.
static void bind_cpu_kernels(torch::Library& aten) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (name.getNamespace() == "aten" && op->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
      aten.impl(c10::toString(name).c_str(), host_kernel());
    }
  }
}

TORCH_LIBRARY(emulated_npu, library) {
  c10::SetAllocator(kNpu, device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks());

  library.def("host_alias", &host_alias);
  library.def("await_work", []() { await_work(); });
  library.def("count_waits", []() -> int64_t { return waits; });
  library.def("peek_device_count", []() -> int64_t { return peek_device_count(); });
  library.def("set_global_rank", [](int64_t rank) { global_rank = rank; });
  library.def("default_generator", [](int64_t index) -> at::Generator { return default_generator(index); });
  library.def("seed_all_devices", [](int64_t seed) {
    for (int index = 0; index < kMaxDevices; ++index) {
      at::Generator(default_generator(index)).set_current_seed(seed);
    }
  });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, everything) {
  everything.fallback(host_kernel());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, aten) {
  aten.impl("_copy_from", &copy_from);
  aten.impl("_to_copy", &to_copy);
  aten.impl("native_dropout", &native_dropout);
  aten.impl("record_stream", &record_stream);
  aten.impl("_has_compatible_shallow_copy_type", &has_compatible_shallow_copy_type);
  // These choose an implementation by device type, and know none for the npu.
  aten.impl("convolution", host_kernel());
  aten.impl("convolution_backward", host_kernel());
  bind_cpu_kernels(aten);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, aten) {
  aten.impl("_has_compatible_shallow_copy_type", &has_compatible_shallow_copy_type);
}

}  // namespace emulated_npu

// Autocast follows CUDA's policy, which Ascend's is nearly all of. Torch's macros expect this namespace and `m`.
namespace at::autocast {

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

#define IN_LOWER_PRECISION(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define IN_FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define WITH_FP32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define IN_WIDEST_TYPE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  AT_FORALL_LOWER_PRECISION_FP(IN_LOWER_PRECISION)
  AT_FORALL_FP32(IN_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(WITH_FP32_RESULT)
  AT_FORALL_PROMOTE(IN_WIDEST_TYPE)
}

}  // namespace at::autocast
