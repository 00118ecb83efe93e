// CPU tensors that share the bytes of npu tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "memory.h"

namespace emulated_npu {

inline bool on_npu(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kNpu;
}

// Goes to the implementation, because `set_` would refuse a storage that was freed by resizing it to nothing.
inline void copy_geometry(const at::Tensor& from, const at::Tensor& to) {
  c10::TensorImpl* target = to.unsafeGetTensorImpl();
  if (from.sizes() != to.sizes() || from.strides() != to.strides() || from.storage_offset() != to.storage_offset()) {
    target->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  }
  target->_set_conj(from.is_conj());
  target->_set_neg(from.is_neg());
}

// A tensor shaped like `model` over another storage.
inline at::Tensor tensor_over(c10::Storage storage, c10::DispatchKey backend, const at::Tensor& model) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), backend, model.dtype());
  copy_geometry(model, tensor);
  if (model.unsafeGetTensorImpl()->is_wrapped_number()) {
    tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return tensor;
}

// A resizable CPU storage that borrows the bytes of an npu storage, and keeps it alive.
inline c10::Storage borrow(const c10::Storage& storage) {
  const auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr bytes(storage.mutable_data(), new c10::Storage(storage), release, c10::Device(c10::kCPU));
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(bytes), c10::GetCPUAllocator(), true};
}

inline at::Tensor host_alias(const at::Tensor& tensor) {
  return on_npu(tensor) ? tensor_over(borrow(tensor.storage()), c10::DispatchKey::CPU, tensor) : tensor;
}

}  // namespace emulated_npu
