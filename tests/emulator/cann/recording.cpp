// A record of what torch_npu asks of CANN, for benchmarks/counting.
#include <atomic>
#include <mutex>

#include "emulator.h"

namespace {

std::atomic<bool> is_on = false;
std::mutex mutex;
std::vector<std::string> entries;

}  // namespace

void record(const std::string& entry, aclrtStream stream) {
  if (!is_on) return;
  const std::lock_guard lock(mutex);
  entries.push_back(json_list({json(stream), entry}));
}

// Returns a JSON list of the streams and entries since the last call, and then goes on recording or not.
extern "C" const char* emulator_take_recording(bool goes_on) {
  static std::string text;
  const std::lock_guard lock(mutex);
  text = json_list(entries);
  entries.clear();
  is_on = goes_on;
  return text.c_str();
}
