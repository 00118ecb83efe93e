// HCCL's entry points. site/emulated_chip/collectives.py moves the data, in the order of the stream.
#include <third_party/hccl/inc/hccl/hccl.h>

#include <cstring>
#include <fstream>
#include <random>
#include <sstream>

#include "emulator.h"

namespace {

struct Communicator {
  // The same on all its ranks, and on no others.
  std::string name;
  int64_t size, rank, buffer_bytes;

  std::string as_json() const { return json_list({json(name.c_str()), json(size), json(rank)}); }
};

Communicator& communicator(HcclComm handle) { return *static_cast<Communicator*>(handle); }

// Like HCCL, it returns once all ranks have come, and keeps a buffer on the device for each direction.
HcclResult connect(const std::string& name, uint32_t size, uint32_t rank, HcclComm* handle) {
  const Communicator made{name, size, rank, 2 * std::stol(setting("HCCL_BUFFSIZE", "200")) << 20};
  if (!take_memory(made.buffer_bytes)) return HcclResult(fail(HCCL_E_MEMORY, "EL0004: Failed to allocate memory."));
  if (const std::string error = run_on_chip(json_list({json("HcclConnect"), made.as_json()})); !error.empty()) {
    return HcclResult(fail(HCCL_E_TIMEOUT, error));
  }
  *handle = new Communicator(made);
  return HCCL_SUCCESS;
}

std::string argument(const std::string& text) { return text; }
std::string argument(const void* address) { return json(address); }
std::string argument(uint64_t number) { return json(int64_t(number)); }

template <class... Values>
HcclResult queue(const char* name, HcclComm handle, aclrtStream stream, Values... values) {
  launch(json_list({json(name), communicator(handle).as_json(), argument(values)...}), stream);
  return HCCL_SUCCESS;
}

// As HCCL's header lists them.
bool is_reducible(HcclDataType type) {
  return type <= HCCL_DATA_TYPE_INT64 || type == HCCL_DATA_TYPE_BFP16;
}

HcclResult refuse_type() { return HcclResult(fail(HCCL_E_NOT_SUPPORT, "EI0003: HCCL cannot reduce this data type.")); }

}  // namespace

extern "C" {

HcclResult HcclGetRootInfo(HcclRootInfo* root) {
  std::random_device random;
  snprintf(root->internal, sizeof root->internal, "%08x%08x", random(), random());
  return HCCL_SUCCESS;
}

HcclResult HcclCommInitRootInfo(uint32_t size, const HcclRootInfo* root, uint32_t rank, HcclComm* handle) {
  return connect(root->internal, size, rank, handle);
}

HcclResult HcclCommInitRootInfoConfig(uint32_t size, const HcclRootInfo* root, uint32_t rank, const HcclCommConfig*,
                                      HcclComm* handle) {
  return connect(root->internal, size, rank, handle);
}

// The ranks of a rank table find each other by its text and by the job's port.
HcclResult HcclCommInitClusterInfoConfig(const char* path, uint32_t rank, HcclCommConfig*, HcclComm* handle) {
  std::stringstream file;
  file << std::ifstream(path).rdbuf();
  const std::string table = file.str();
  uint32_t size = 0;
  for (size_t at = 0; (at = table.find("\"rank_id\"", at + 1)) != std::string::npos;) ++size;
  if (rank >= size) return HcclResult(fail(HCCL_E_PARA, "EI0004: The rank table lacks this rank."));
  return connect(std::to_string(std::hash<std::string>()(table + setting("HCCL_IF_BASE_PORT"))), size, rank, handle);
}

HcclResult HcclCreateSubCommConfig(HcclComm* whole, uint32_t size, uint32_t* ranks, uint64_t id, uint32_t rank,
                                   HcclCommConfig*, HcclComm* handle) {
  const std::string name = communicator(*whole).name + json_numbers<int64_t>(ranks, size) + std::to_string(id);
  return connect(std::to_string(std::hash<std::string>()(name)), size, rank, handle);
}

HcclResult HcclCommDestroy(HcclComm handle) {
  take_memory(-communicator(handle).buffer_bytes);
  delete &communicator(handle);
  return HCCL_SUCCESS;
}

HcclResult HcclGetCommName(HcclComm handle, char* name) {
  strcpy(name, communicator(handle).name.c_str());
  return HCCL_SUCCESS;
}

HcclResult HcclGetCommAsyncError(HcclComm, HcclResult* error) { return *error = HCCL_SUCCESS; }
uint32_t HcclGetCommConfigCapability() { return HCCL_COMM_CONFIG_RESERVED; }

HcclResult HcclAllReduce(void* from, void* to, uint64_t count, HcclDataType type, HcclReduceOp how, HcclComm handle,
                         aclrtStream stream) {
  return is_reducible(type) ? queue("HcclAllReduce", handle, stream, type, count, from, to, how) : refuse_type();
}

HcclResult HcclReduce(void* from, void* to, uint64_t count, HcclDataType type, HcclReduceOp how, uint32_t root,
                      HcclComm handle, aclrtStream stream) {
  return is_reducible(type) ? queue("HcclReduce", handle, stream, type, count, from, to, how, root) : refuse_type();
}

HcclResult HcclReduceScatter(void* from, void* to, uint64_t count, HcclDataType type, HcclReduceOp how, HcclComm handle,
                             aclrtStream stream) {
  return is_reducible(type) ? queue("HcclReduceScatter", handle, stream, type, count, from, to, how) : refuse_type();
}

HcclResult HcclAllGather(void* from, void* to, uint64_t count, HcclDataType type, HcclComm handle, aclrtStream stream) {
  return queue("HcclAllGather", handle, stream, type, count, from, to);
}

HcclResult HcclBroadcast(void* data, uint64_t count, HcclDataType type, uint32_t root, HcclComm handle,
                         aclrtStream stream) {
  return queue("HcclBroadcast", handle, stream, type, count, data, root);
}

HcclResult HcclScatter(void* from, void* to, uint64_t count, HcclDataType type, uint32_t root, HcclComm handle,
                       aclrtStream stream) {
  return queue("HcclScatter", handle, stream, type, count, from, to, root);
}

HcclResult HcclSend(void* data, uint64_t count, HcclDataType type, uint32_t peer, HcclComm handle, aclrtStream stream) {
  return queue("HcclSend", handle, stream, type, count, data, peer);
}

HcclResult HcclRecv(void* data, uint64_t count, HcclDataType type, uint32_t peer, HcclComm handle, aclrtStream stream) {
  return queue("HcclRecv", handle, stream, type, count, data, peer);
}

HcclResult HcclBatchSendRecv(HcclSendRecvItem* items, uint32_t count, HcclComm handle, aclrtStream stream) {
  std::vector<std::string> sends, receives;
  for (const HcclSendRecvItem& item : std::vector(items, items + count)) {
    const auto fields = {argument(item.dataType), argument(item.count), argument(item.buf), argument(item.remoteRank)};
    (item.sendRecvType == HCCL_SEND ? sends : receives).push_back(json_list(fields));
  }
  return queue("HcclBatchSendRecv", handle, stream, json_list(sends), json_list(receives));
}

HcclResult HcclAlltoAll(const void* from, uint64_t count, HcclDataType type, const void* to, uint64_t, HcclDataType,
                        HcclComm handle, aclrtStream stream) {
  return queue("HcclAlltoAll", handle, stream, type, count, from, to);
}

HcclResult HcclAlltoAllV(const void* from, const void* sent, const void* sent_at, HcclDataType type, const void* to,
                         const void* received, const void* received_at, HcclDataType, HcclComm handle,
                         aclrtStream stream) {
  const auto by_rank = [&](const void* numbers) {
    return json_numbers<int64_t>(static_cast<const uint64_t*>(numbers), communicator(handle).size);
  };
  return queue("HcclAlltoAllV", handle, stream, type, by_rank(sent), from, by_rank(sent_at), by_rank(received), to,
               by_rank(received_at));
}
}
