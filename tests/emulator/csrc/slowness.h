// The fault that makes the matrix products of one rank slow.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <set>
#include <string>
#include <thread>

namespace emulated_npu {

// Unknown until the process joins an hccl group.
inline std::atomic<int64_t> global_rank = -1;

inline void delay_slow_matrix_product(const std::string& op_name) {
  static const std::set<std::string> products = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::mv"};
  if (!products.contains(op_name)) {
    return;
  }
  const char* slow_rank = std::getenv("EMULATED_NPU_SLOW_RANK");
  if (slow_rank != nullptr && slow_rank == std::to_string(global_rank)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace emulated_npu
