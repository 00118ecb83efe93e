// CANN's profiler records nothing here. Its folder gets the settings that reached it.
#include <filesystem>
#include <fstream>

#include "emulator.h"

namespace {

std::string folder, settings;

}  // namespace

extern "C" {

aclError aclprofInit(const char* path, size_t length) {
  folder = std::string(path, length);
  return 0;
}

void* aclprofCreateConfig(uint32_t*, uint32_t, int metrics, void*, uint64_t kinds_of_data) {
  settings = "{\"metrics\": " + std::to_string(metrics) + ", \"kinds_of_data\": " + std::to_string(kinds_of_data) + "}";
  return &settings;
}

aclError aclprofStart(const void*) {
  if (setting("EMULATED_NPU_REFUSED_OP") == "profiler") return fail(ACL_ERROR_PROFILING_FAILURE, "It did not start.");
  // The real one's has digits where this has a word, and torch_npu would hand that to CANN's msprof.
  std::filesystem::create_directory(folder + "/PROF_emulated");
  std::ofstream(folder + "/PROF_emulated/settings.json") << settings;
  return 0;
}
}
