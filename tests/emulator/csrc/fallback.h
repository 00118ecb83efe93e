// Runs any operator on the npu by calling its CPU kernel on aliases of the arguments.
// Torch's own CPU fallback copies instead, so it can do neither views nor resizing.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>

#include "alias.h"
#include "generator.h"
#include "slowness.h"

namespace emulated_npu {

// Applies `convert` to the tensors in a value, be it a tensor or a list.
inline c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& convert) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? c10::IValue(convert(value.toTensor())) : value;
  }
  if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList converted(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) {
      converted.push_back(map_tensors(element, convert));
    }
    return converted;
  }
  return value;
}

// The translation of one call, from the device to the host and back.
class HostCall {
 public:
  explicit HostCall(const c10::FunctionSchema& schema) : schema_(schema) {}

  void arguments_to_host(c10::IValue* values) {
    const auto& arguments = schema_.arguments();
    for (size_t i = 0; i < arguments.size(); ++i) {
      values[i] = argument_to_host(arguments[i], values[i]);
    }
    index_ = resolve_index(index_);
    TORCH_CHECK(!has_misplaced_cpu_tensor_, kMixedDevices, "npu:", int{index_}, " and cpu! (in ", schema_.name(), ")");

    // Generators come second, because the default one depends on the device of the other arguments.
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].name() == "generator") {
        const bool given = values[i].isGenerator() && values[i].toGenerator().defined();
        values[i] = host_generator(given ? values[i].toGenerator() : default_generator(index_));
      }
    }
  }

  // Repeats on the originals whatever resizing or rebinding the kernel did to the aliases.
  void write_back() {
    for (const auto& [_, storage] : storages_) {
      if (storage.host.data() != storage.device.data()) {
        storage.device.set_data_ptr_noswap(adopt(storage.host, index_));
        storage.device.set_nbytes(storage.host.nbytes());
      }
    }
    for (const auto& [_, tensor] : tensors_) {
      if (!tensor.written) {
        continue;
      }
      const c10::Storage storage = storage_to_device(tensor.host.storage()).device;
      if (!storage.is_alias_of(tensor.device.storage())) {
        tensor.device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      }
      copy_geometry(tensor.host, tensor.device);
    }
  }

  at::Tensor result_to_device(const at::Tensor& result) {
    if (const auto argument = tensors_.find(result.unsafeGetTensorImpl()); argument != tensors_.end()) {
      return argument->second.device;
    }
    const StoragePair& storage = storage_to_device(result.storage());
    if (storage.viewed_keys.empty()) {
      return tensor_over(storage.device, c10::DispatchKey::PrivateUse1, result);
    }
    // A view takes the keys of its base, so that it is an inference tensor only if the base is one.
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(storage.device), storage.viewed_keys, result.dtype());
    copy_geometry(result, view);
    return view;
  }

 private:
  static constexpr auto kMixedDevices =
      "Expected all tensors to be on the same device, but found at least two devices, ";

  struct StoragePair {
    c10::Storage device;
    c10::Storage host;
    c10::DispatchKeySet viewed_keys;
  };

  struct TensorPair {
    at::Tensor device;
    at::Tensor host;
    bool written = false;
  };

  c10::IValue argument_to_host(const c10::Argument& argument, const c10::IValue& value) {
    if (value.isDevice() && value.toDevice().type() == kNpu) {
      use_device(resolve_index(value.toDevice().index()));
      return c10::Device(c10::kCPU);
    }
    if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device_type() == kNpu, "Attempted to set an npu tensor's storage to a cpu storage");
      return storage_to_host(value.toStorage()).host;
    }
    const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    const bool holds_indices = argument.name() == "indices" && value.isList();
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (on_npu(tensor)) {
        return tensor_to_host(tensor, written);
      }
      // As on other accelerators, scalars and indices may stay on the host.
      has_misplaced_cpu_tensor_ |= written || (tensor.dim() > 0 && !holds_indices);
      return tensor;
    });
  }

  void use_device(c10::DeviceIndex index) {
    TORCH_CHECK(index_ < 0 || index_ == index,
                kMixedDevices, "npu:", int{index_}, " and npu:", int{index}, "! (in ", schema_.name(), ")");
    index_ = index;
  }

  // One alias for each storage and each tensor, so that the kernel's checks for overlap and identity still hold.
  StoragePair& storage_to_host(const c10::Storage& storage) {
    use_device(storage.device().index());
    auto& alias = alias_of_[storage.unsafeGetStorageImpl()];
    if (alias == nullptr) {
      const c10::Storage host = borrow(storage);
      alias = host.unsafeGetStorageImpl();
      storages_[alias] = {storage, host};
    }
    return storages_[alias];
  }

  at::Tensor tensor_to_host(const at::Tensor& tensor, bool written) {
    auto& alias = alias_of_[tensor.unsafeGetTensorImpl()];
    if (alias == nullptr) {
      StoragePair& storage = storage_to_host(tensor.storage());
      storage.viewed_keys = tensor.key_set();
      const at::Tensor host = tensor_over(storage.host, c10::DispatchKey::CPU, tensor);
      alias = host.unsafeGetTensorImpl();
      tensors_[alias] = {tensor, host};
    }
    TensorPair& pair = tensors_[alias];
    pair.written |= written;
    return pair.host;
  }

  const StoragePair& storage_to_device(const c10::Storage& host) {
    StoragePair& pair = storages_[host.unsafeGetStorageImpl()];
    if (!pair.device) {
      pair.host = host;
      pair.device = {c10::Storage::use_byte_size_t(), host.nbytes(), adopt(host, index_), device_allocator, true};
    }
    return pair;
  }

  const c10::FunctionSchema& schema_;
  c10::DeviceIndex index_ = -1;
  bool has_misplaced_cpu_tensor_ = false;
  std::unordered_map<const void*, const void*> alias_of_;
  // Both are keyed by the alias.
  std::unordered_map<const void*, StoragePair> storages_;
  std::unordered_map<const void*, TensorPair> tensors_;
};

// A product in half precision is summed in fp32 and rounded once, as on Ascend. Most CPUs' own is 20 times slower.
inline void run_in_fp32(const c10::OperatorHandle& op, torch::jit::Stack* stack, size_t first) {
  std::unordered_map<const void*, at::Tensor> narrow_of;
  at::ScalarType type = at::kFloat;
  const auto widen = [&](const at::Tensor& tensor) {
    if (narrow_of.empty()) {
      type = tensor.scalar_type();
    }
    TORCH_CHECK(tensor.scalar_type() == type, op.schema().name(), ": expected the factors to have the same dtype");
    const at::Tensor wide = tensor.to(at::kFloat);
    narrow_of[wide.unsafeGetTensorImpl()] = tensor;
    return wide;
  };
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], widen);
  }
  // Keeps the wide arguments alive, so that no result has the address of one.
  const torch::jit::Stack arguments(stack->begin() + first, stack->end());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& wide) {
      const auto out = narrow_of.find(wide.unsafeGetTensorImpl());
      return out == narrow_of.end() ? wide.to(type) : out->second.resize_(wide.sizes()).copy_(wide);
    });
  }
}

inline bool is_narrow_product(const std::string& name, const c10::IValue* arguments) {
  const bool is_product = name == "aten::mm" || name == "aten::addmm" || name == "aten::bmm" ||
                          name == "aten::convolution" || name == "aten::convolution_backward";
  return is_product && at::isReducedFloatingType(arguments[0].toTensor().scalar_type());
}

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  delay_slow_matrix_product(schema.name());

  HostCall call(schema);
  call.arguments_to_host(stack->data() + first);
  {
    // Autograd and autocast have already had their turn, on the npu tensors.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (is_narrow_product(schema.name(), stack->data() + first)) {
      run_in_fp32(op, stack, first);
    } else {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    }
  }
  call.write_back();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& result) { return call.result_to_device(result); });
  }
}

}  // namespace emulated_npu
