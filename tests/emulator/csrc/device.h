// How many devices there are, which one is current, and their streams and events.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <sstream>

namespace emulated_npu {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

inline int count_from_environment() {
  const char* visible = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (visible == nullptr) {
    const char* installed = std::getenv("EMULATED_NPU_DEVICES");
    return installed == nullptr ? 0 : std::atoi(installed);
  }
  std::istringstream ids(visible);
  int count = 0;
  for (int id = 0, previous = -1; ids >> id; previous = id) {
    if (id <= previous) {
      return 0;  // Ascend's runtime accepts ascending lists only.
    }
    ++count;
    if (ids.get() != ',') {
      break;
    }
  }
  return count;
}

// Zero until the runtime has first been asked for devices and has found some.
inline std::atomic<int> frozen_count = 0;

inline int peek_device_count() {
  return frozen_count > 0 ? frozen_count.load() : count_from_environment();
}

inline int device_count() {
  return frozen_count = peek_device_count();
}

inline thread_local c10::DeviceIndex current_index = 0;

// A valid device index; a negative one stands for the current device.
inline c10::DeviceIndex resolve_index(c10::DeviceIndex requested) {
  const int index = requested < 0 ? current_index : requested;
  TORCH_CHECK(index < device_count(), "Invalid device ID: npu:", index, " with ", device_count(), " visible device(s)");
  return static_cast<c10::DeviceIndex>(index);
}

using Clock = std::chrono::steady_clock;

// How often a real device would have held up the host. Work is done in order, so a wait covers all that came before.
inline std::atomic<int64_t> waits = 0;
inline std::atomic<Clock::time_point> awaited_until;

inline void await_work(Clock::time_point queued_until = Clock::now()) {
  if (queued_until > awaited_until.load()) {
    ++waits;
    awaited_until = queued_until;
  }
}

// Every kernel has finished when it returns, so one stream a device will do and nothing ever has to wait.
class DeviceGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {kNpu, current_index}; }
  void setDevice(c10::Device device) const override { current_index = resolve_index(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_index = device.index(); }
  void synchronizeDevice(c10::DeviceIndex) const override { await_work(); }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, {kNpu, resolve_index(device.index())});
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { await_work(); }

  // An event is the time at which it was recorded.
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    delete as_time(*event);
    *event = new Clock::time_point(Clock::now());
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete as_time(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      await_work(*as_time(event));
    }
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*as_time(end) - *as_time(start)).count();
  }

 private:
  static Clock::time_point* as_time(void* event) { return static_cast<Clock::time_point*>(event); }
};

}  // namespace emulated_npu
