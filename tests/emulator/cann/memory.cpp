// Device memory, which is host memory. New memory has every bit set, which is NaN in each floating type.
#include <sys/mman.h>

#include <cstring>
#include <mutex>

#include "emulator.h"

namespace {

std::mutex mutex;
int64_t used = 0;
// The bytes at each address. They are never destroyed, since torch_npu frees memory while the process ends.
auto& allocated = *new std::map<void*, size_t>;
auto& reserved = *new std::map<void*, size_t>;
auto& mapped = *new std::map<void*, size_t>;

int64_t capacity() {
  const bool is_small = is_first_generation() || setting("EMULATED_NPU_CHIP") == "Ascend910B4";
  return std::stol(setting("EMULATED_NPU_MEMORY_MB", is_small ? "32768" : "65536")) << 20;
}

void remember(std::map<void*, size_t>& blocks, void* address, size_t bytes) {
  const std::lock_guard lock(mutex);
  blocks[address] = bytes;
}

size_t forget(std::map<void*, size_t>& blocks, void* address) {
  const std::lock_guard lock(mutex);
  return blocks.extract(address).mapped();
}

aclError out_of_memory() { return fail(ACL_ERROR_RT_MEMORY_ALLOCATION, "EL0004: Failed to allocate memory."); }

aclError allocate_dirty(void** address, size_t bytes) {
  if (posix_memalign(address, 512, bytes)) return out_of_memory();
  memset(*address, 0xFF, bytes);
  return 0;
}

}  // namespace

bool take_memory(int64_t bytes) {
  const std::lock_guard lock(mutex);
  if (bytes > 0 && used + bytes > capacity()) return false;
  used += bytes;
  return true;
}

extern "C" {

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free, size_t* total) {
  const std::lock_guard lock(mutex);
  *total = capacity();
  *free = *total - used;
  return 0;
}

aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy) {
  if (!take_memory(bytes) || allocate_dirty(address, bytes)) return out_of_memory();
  remember(allocated, *address, bytes);
  return 0;
}

aclError aclrtMallocAlign32(void** address, size_t bytes, aclrtMemMallocPolicy policy) {
  return aclrtMalloc(address, bytes, policy);
}

aclError aclrtFree(void* address) {
  take_memory(-forget(allocated, address));
  free(address);
  return 0;
}

aclError aclrtMallocHost(void** address, size_t bytes) {
  const aclError error = use_a_device();
  return error ? error : allocate_dirty(address, bytes);
}

aclError aclrtFreeHost(void* address) {
  free(address);
  return 0;
}

// These two belong to no stream, and wait for none.
aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind kind) {
  if (bytes > room) return fail(ACL_ERROR_INVALID_PARAM, "The copy does not fit.");
  record(json_list({json("copy"), json(int64_t{kind}), json(int64_t(bytes))}));
  memmove(to, from, bytes);
  return 0;
}

aclError aclrtMemset(void* to, size_t, int32_t value, size_t bytes) {
  memset(to, value, bytes);
  return 0;
}

// The rest serves expandable_segments:True. A handle of physical memory is its size.

aclError aclrtReserveMemAddress(void** address, size_t bytes, size_t, void*, uint64_t) {
  *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return out_of_memory();
  remember(reserved, *address, bytes);
  return 0;
}

aclError aclrtReleaseMemAddress(void* address) { return munmap(address, forget(reserved, address)); }

aclError aclrtMallocPhysical(aclrtDrvMemHandle* handle, size_t bytes, const aclrtPhysicalMemProp*, uint64_t) {
  if (!take_memory(bytes)) return out_of_memory();
  *handle = reinterpret_cast<aclrtDrvMemHandle>(bytes);
  return 0;
}

aclError aclrtFreePhysical(aclrtDrvMemHandle handle) {
  take_memory(-reinterpret_cast<int64_t>(handle));
  return 0;
}

aclError aclrtMapMem(void* address, size_t bytes, size_t, aclrtDrvMemHandle, uint64_t) {
  if (mprotect(address, bytes, PROT_READ | PROT_WRITE)) return out_of_memory();
  memset(address, 0xFF, bytes);
  remember(mapped, address, bytes);
  return 0;
}

aclError aclrtUnmapMem(void* address) {
  const size_t bytes = forget(mapped, address);
  return madvise(address, bytes, MADV_DONTNEED) || mprotect(address, bytes, PROT_NONE);
}
}
