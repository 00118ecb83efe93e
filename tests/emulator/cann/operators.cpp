#include "operators.h"

#include <cstdarg>
#include <deque>
#include <memory>
#include <sstream>

#include "emulator.h"

namespace {

constexpr int kInvalidParameter = 161002, kNoKernel = 561103;

Argument plain_argument(char letter, va_list& values) {
  if (letter == 's') return {json(va_arg(values, const char*))};
  if (letter == 'f') {
    const double value = va_arg(values, double);
    return {json(value), value};
  }
  const int64_t value = va_arg(values, int64_t);
  return {letter == 'b' ? (value ? "true" : "false") : json(value), static_cast<double>(value)};
}

}  // namespace

int emulator_prepare(const char* name, const char* signature, uint64_t types, uint64_t* workspace, void** executor,
                     ...) {
  static const Argument absent;
  std::deque<Argument> plain;
  std::vector<std::string> call = {json(name)};
  Arguments arguments;
  const Argument* first_tensor = nullptr;

  va_list values;
  va_start(values, executor);
  std::istringstream words(signature);
  for (std::string word; words >> word;) {
    const Argument* argument =
        word[0] == 'p' ? va_arg(values, const Argument*) : &plain.emplace_back(plain_argument(word[0], values));
    argument = argument ? argument : &absent;
    arguments[word.substr(1)] = argument;
    call.push_back(argument->json);
    const Argument* leaf = argument->items.empty() ? argument : argument->items[0];
    if (!first_tensor && leaf && leaf->is_tensor()) first_tensor = leaf;
  }
  va_end(values);

  if (const std::string reason = refusal(name, arguments, first_tensor, types); !reason.empty()) {
    return fail(kInvalidParameter, "EZ1001: aclnn" + std::string(name) + " refuses its arguments: " + reason);
  }
  *workspace = 0;
  *executor = new std::string(json_list(call));
  return 0;
}

int emulator_execute(void* executor, void* stream) {
  return launch(*std::unique_ptr<std::string>(static_cast<std::string*>(executor)), stream);
}

int emulator_lacks(const char* name) { return fail(kNoKernel, std::string(name) + " is not emulated."); }

// The older operators, which CANN compiles when they are first used.
extern "C" aclError aclopCompileAndExecute(const char* name, ...) {
  return emulator_lacks(("The compiled operator " + std::string(name)).c_str());
}

extern "C" aclError aclopCompileAndExecuteV2(const char* name, ...) { return aclopCompileAndExecute(name); }
