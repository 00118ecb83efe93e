// Device memory and pinned memory. Both are host memory, with a label and some bookkeeping.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

namespace emulated_npu {

struct Usage {
  std::atomic<int64_t> current = 0;
  std::atomic<int64_t> peak = 0;

  void add(int64_t bytes) {
    const int64_t now = current += bytes;
    int64_t highest = peak;
    while (now > highest && !peak.compare_exchange_weak(highest, now)) {
    }
  }
};

inline Usage usage[kMaxDevices];

// Turns the bytes of a host storage into device memory, without copying them.
inline c10::DataPtr adopt(c10::Storage host, c10::DeviceIndex index) {
  struct Block {
    c10::Storage host;
    c10::DeviceIndex index;
    int64_t bytes;
  };
  auto* block = new Block{host, index, static_cast<int64_t>(host.nbytes())};
  usage[index].add(block->bytes);
  const auto release = [](void* context) {
    const std::unique_ptr<Block> released(static_cast<Block*>(context));
    usage[released->index].add(-released->bytes);
  };
  return {host.mutable_data(), block, release, {kNpu, index}};
}

inline c10::DataPtr allocate_on(c10::DeviceIndex index, size_t bytes) {
  return adopt(c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()), index);
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(resolve_index(-1), bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}

  void resetPeakStats(c10::DeviceIndex index) override {
    Usage& used = usage[resolve_index(index)];
    used.peak = used.current.load();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const Usage& used = usage[resolve_index(index)];
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = used.current;
    stats.allocated_bytes[0].peak = used.peak;
    stats.reserved_bytes = stats.active_bytes = stats.allocated_bytes;  // Nothing is cached.
    return stats;
  }
};

// Remembers its live ranges, because DDP asserts that what it pinned is reported as pinned.
class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  bool owns(const void* pointer) {
    const auto* address = static_cast<const char*>(pointer);
    const std::lock_guard lock(mutex_);
    const auto following = end_by_start_.upper_bound(address);
    return following != end_by_start_.begin() && address < std::prev(following)->second;
  }

 private:
  static void release(void* start);

  std::mutex mutex_;
  std::map<const char*, const char*> end_by_start_;
};

// Never destroyed: tensors can outlive this library's statics at exit.
inline auto* const device_allocator = new DeviceAllocator();
inline auto* const pinned_allocator = new PinnedAllocator();

inline c10::DataPtr PinnedAllocator::allocate(size_t bytes) {
  auto* start = static_cast<char*>(c10::alloc_cpu(bytes));
  const std::lock_guard lock(mutex_);
  end_by_start_[start] = start + bytes;
  return {start, start, &release, c10::Device(c10::kCPU)};
}

inline void PinnedAllocator::release(void* start) {
  const std::lock_guard lock(pinned_allocator->mutex_);
  pinned_allocator->end_by_start_.erase(static_cast<const char*>(start));
  c10::free_cpu(start);
}

}  // namespace emulated_npu
