// PyPI's torch is a CUDA build, whose allocator has claimed two names of options that torch_npu's claims too, and
// torch_npu would abort. It links to this library, so this runs just before its own initialisers.
#include <c10/core/AllocatorConfig.h>

__attribute__((constructor)) static void release_names_of_options() {
  auto& claimed = c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys();
  claimed.erase("pinned_reserve_segment_size_mb");
  claimed.erase("per_process_memory_fraction");
}
