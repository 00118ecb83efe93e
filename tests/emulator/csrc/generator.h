// Random numbers: each npu generator wraps a CPU generator of its own.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <vector>

#include "device.h"

namespace emulated_npu {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex index, at::Generator wrapped = at::detail::createCPUGenerator())
      : c10::GeneratorImpl({kNpu, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host(std::move(wrapped)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }

  at::Generator host;

 private:
  Generator* clone_impl() const override { return new Generator(device().index(), host.clone()); }
};

// There is one for every possible device, so that seeding does not have to freeze the device count.
inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* const generators = [] {
    auto* created = new std::vector<at::Generator>();
    for (int device = 0; device < kMaxDevices; ++device) {
      created->push_back(at::make_generator<Generator>(device));
    }
    return created;
  }();
  return generators->at(index < 0 ? current_index : index);
}

inline at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kNpu,
              "Expected a 'npu' device type for generator but found '", generator.device().type(), "'");
  return generator.get<Generator>()->host;
}

}  // namespace emulated_npu
