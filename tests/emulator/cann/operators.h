// The two halves of every aclnn operator. build.py writes the entry points that call them.
#pragma once

#include <cstdint>

extern "C" {

// The first half checks the arguments, and makes an executor of them. `signature` has a word for each argument: a
// letter for its C type, and then its name.
int emulator_prepare(const char* name, const char* signature, uint64_t types, uint64_t* workspace, void** executor, ...);
// The second half queues the work.
int emulator_execute(void* executor, void* stream);
int emulator_lacks(const char* name);
}
