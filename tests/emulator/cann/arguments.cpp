// The descriptions of tensors, scalars and lists that aclnn operators take, and their form in JSON.
#include <charconv>
#include <cmath>
#include <mutex>

#include "emulator.h"

std::string json(int64_t value) { return std::to_string(value); }
std::string json(const void* address) { return json(reinterpret_cast<int64_t>(address)); }
std::string json(const char* text) { return text ? '"' + std::string(text) + '"' : "null"; }

std::string json(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, value, std::chars_format::scientific).ptr};
}

std::string json_list(const std::vector<std::string>& items) {
  std::string text = "[";
  for (const std::string& item : items) text.append(text.size() > 1 ? "," : "").append(item);
  return text + "]";
}

namespace {

// The sizes of the results that depend on the data, by each one's address.
std::mutex mutex;
std::map<void*, std::vector<int64_t>> computed_sizes;

Argument* list_of(const Argument* const* items, uint64_t count) {
  std::vector<std::string> texts;
  for (uint64_t index = 0; index < count; ++index) texts.push_back(items[index] ? items[index]->json : "null");
  return new Argument{.json = json_list(texts), .items = {items, items + count}};
}

int destroy(const Argument* argument) {
  if (argument) {
    for (const Argument* item : argument->items) destroy(item);
  }
  delete argument;
  return 0;
}

}  // namespace

extern "C" {

Argument* aclCreateTensor(const int64_t* sizes, uint64_t dimensions, aclDataType type, const int64_t* strides,
                          int64_t offset, aclFormat format, const int64_t*, uint64_t, void* data) {
  const std::string fields = json_list({json(data), json(int64_t{type}), json_numbers<int64_t>(sizes, dimensions),
                                        json_numbers<int64_t>(strides, dimensions), json(offset)});
  return new Argument{.json = "{\"tensor\":" + fields + "}",
                      .type = type,
                      .format = format,
                      .data = data,
                      .strides = {strides, strides + dimensions},
                      .sizes = {sizes, sizes + dimensions}};
}

Argument* aclCreateScalar(void* value, aclDataType type) {
  if (type == ACL_DOUBLE) return new Argument{json(*static_cast<double*>(value))};
  if (type == ACL_INT64) return new Argument{json(*static_cast<int64_t*>(value))};
  if (type == ACL_BOOL) return new Argument{*static_cast<bool*>(value) ? "true" : "false"};
  return nullptr;
}

Argument* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return new Argument{.json = json_numbers<int64_t>(values, count), .sizes = {values, values + count}};
}

Argument* aclCreateFloatArray(const float* values, uint64_t count) {
  return new Argument{json_numbers<double>(values, count)};
}

Argument* aclCreateBoolArray(const bool* values, uint64_t count) {
  return new Argument{json_numbers<int64_t>(values, count)};
}

Argument* aclCreateTensorList(const Argument* const* items, uint64_t count) { return list_of(items, count); }
Argument* aclCreateScalarList(const Argument* const* items, uint64_t count) { return list_of(items, count); }

int aclDestroyTensor(const Argument* argument) { return destroy(argument); }
int aclDestroyScalar(const Argument* argument) { return destroy(argument); }
int aclDestroyIntArray(const Argument* argument) { return destroy(argument); }
int aclDestroyFloatArray(const Argument* argument) { return destroy(argument); }
int aclDestroyBoolArray(const Argument* argument) { return destroy(argument); }
int aclDestroyTensorList(const Argument* argument) { return destroy(argument); }
int aclDestroyScalarList(const Argument* argument) { return destroy(argument); }

void emulator_set_sizes(void* data, const int64_t* sizes, int dimensions) {
  const std::lock_guard lock(mutex);
  computed_sizes[data] = {sizes, sizes + dimensions};
}

// The caller deletes the array.
int aclGetViewShape(const Argument* tensor, int64_t** sizes, uint64_t* dimensions) {
  const std::lock_guard lock(mutex);
  const auto computed = computed_sizes.extract(tensor->data);
  const std::vector<int64_t>& found = computed ? computed.mapped() : tensor->sizes;
  *dimensions = found.size();
  *sizes = new int64_t[found.size()];
  std::copy(found.begin(), found.end(), *sizes);
  return 0;
}
}
