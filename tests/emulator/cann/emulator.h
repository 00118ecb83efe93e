// What the parts of the emulated CANN share. None of them needs torch: the arithmetic is in site/emulated_chip.
#pragma once

#include <acl/acl.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

// arguments.cpp

// Stands for every aclTensor, aclScalar, array and list, and for an operator's plain arguments.
struct Argument {
  std::string json = "null";
  double number = 0;
  // These are a tensor's.
  aclDataType type = ACL_DT_UNDEFINED;
  aclFormat format = ACL_FORMAT_ND;
  void* data = nullptr;
  std::vector<int64_t> strides;
  // A tensor's sizes, or the numbers of an aclIntArray.
  std::vector<int64_t> sizes;
  std::vector<const Argument*> items;

  bool is_given() const { return json != "null"; }
  bool is_tensor() const { return type != ACL_DT_UNDEFINED; }
  int64_t dimensions() const { return sizes.size(); }
  int64_t size(int64_t axis) const { return sizes.at(axis < 0 ? axis + dimensions() : axis); }
};

std::string json(int64_t value);
std::string json(double value);
std::string json(const void* address);
std::string json(const char* text);
std::string json_list(const std::vector<std::string>& items);

template <class Wide, class Number>
std::string json_numbers(const Number* values, uint64_t count) {
  std::vector<std::string> items;
  for (uint64_t index = 0; index < count; ++index) items.push_back(json(static_cast<Wide>(values[index])));
  return json_list(items);
}

// devices.cpp

// Keeps the text for aclGetRecentErrMsg, and returns the code.
int fail(int code, const std::string& text);
std::string setting(const char* name, const std::string& otherwise = "");
bool is_first_generation();
// As torch_npu sets CANN up, a thread that has chosen no device opens the first.
aclError use_a_device();
// Whether that fault is switched on for the device that this process has opened.
extern "C" bool emulator_strikes(const char* fault);

// limits.cpp

using Arguments = std::map<std::string, const Argument*>;
// Why CANN would refuse the call, or nothing. `types` has a bit for each aclDataType that the first tensor may have.
std::string refusal(const std::string& name, const Arguments& arguments, const Argument* first, uint64_t types);

// memory.cpp

// Returns false if the device has no room. A negative number gives memory back.
bool take_memory(int64_t bytes);

// python.cpp

// Has emulated_chip carry out a call, which is a JSON list of a name and arguments. Returns its error, or nothing.
std::string run_on_chip(const std::string& call);
// The chip needs Python's lock, so a thread that waits for the chip gives it up.
void without_gil(const std::function<void()>& waiting);

// recording.cpp

// Notes a JSON list of a name and arguments, if a recording is on.
void record(const std::string& entry, aclrtStream stream = nullptr);

// streams.cpp

// Queues a call for the chip. It never waits, and never takes Python's lock.
int launch(const std::string& call, aclrtStream stream);
