// What CANN's documents refuse of types and shapes. This runs in torch_npu's own threads, which must not need Python.
// The names of the arguments are those in site/emulated_chip/operators.
#include <algorithm>
#include <set>
#include <stdexcept>

#include "emulator.h"

namespace {

void require(bool condition, const std::string& otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

void require_one_type(const Argument& one, const Argument& other) {
  require(one.type == other.type, "the inputs must have one type");
}

bool is_transposed(const Argument& matrix) {
  return matrix.strides.end()[-2] == 1 && matrix.strides.end()[-1] == matrix.size(-2);
}

void check_any_tensor(const Argument& tensor) {
  // The others are tiled layouts of the chip's own.
  static const std::set<int> plain = {ACL_FORMAT_NCHW, ACL_FORMAT_NHWC, ACL_FORMAT_ND, ACL_FORMAT_NCDHW, ACL_FORMAT_NCL};
  require(plain.count(tensor.format), "a private format is not emulated");
  require(tensor.dimensions() <= 8, "a tensor has at most 8 dimensions");
  require(tensor.type != ACL_BF16 || !is_first_generation(), "this chip has no bf16");
}

void check_rms_norm(const Arguments& call) {
  const Argument &values = *call.at("values"), &weight = *call.at("weight");
  if (weight.type != ACL_FLOAT || is_first_generation()) require_one_type(values, weight);
  require(values.dimensions() >= 2, "the input must have 2 to 8 dimensions");
  require(weight.dimensions() <= values.dimensions() &&
              std::equal(weight.sizes.rbegin(), weight.sizes.rend(), values.sizes.rbegin()),
          "gamma must match the last dimensions of the input");
}

void check_gate(const Arguments& call) {
  require(call.at("values")->size(call.at("axis")->number) % 2 == 0, "the axis that is split must be even");
}

void check_rotary(const Arguments& call) {
  const Argument &values = *call.at("values"), &cos = *call.at("cos"), &sin = *call.at("sin");
  require_one_type(values, cos);
  require_one_type(values, sin);
  require(values.dimensions() == 4 && cos.dimensions() == 4, "the inputs must have 4 dimensions");
  require(cos.sizes == sin.sizes, "cos and sin must have one shape");
  require(values.size(3) % 2 == 0 && values.size(3) < 896, "a head's width must be even and below 896");
  require(values.size(0) < 1000, "the batch must be below 1000");
  for (int axis = 0; axis < 4; ++axis) {
    require(cos.size(axis) == values.size(axis) || (cos.size(axis) == 1 && axis < 3), "cos and sin do not broadcast");
  }
}

void check_cross_entropy(const Arguments& call) {
  const Argument &logits = *call.at("logits"), &targets = *call.at("targets");
  require(logits.dimensions() == 2 && 0 < logits.size(0) && logits.size(0) <= 200'000,
          "the input must be [N, C], with N at most 200000");
  require(targets.type == ACL_INT64 && targets.sizes == std::vector{logits.size(0)}, "the target must be int64 and [N]");
  require(call.at("ignored")->number < logits.size(1), "ignoreIndex must be below the number of classes");
}

void check_packed_sequences(const Argument& packed, const Argument& ends) {
  require(packed.dimensions() == 3 && ends.dimensions() > 0, "TND needs 3 dimensions and the sequences' ends");
  require(ends.dimensions() <= 1 << 10, "TND takes at most 1024 sequences");
  require(packed.size(0) <= 1 << 20, "TND takes at most 1048576 tokens");
  require(std::is_sorted(ends.sizes.begin(), ends.sizes.end()) && ends.sizes.back() == packed.size(0),
          "the lengths must be cumulative, and end at T");
}

void check_attention(const Arguments& call) {
  const Argument &query = *call.at("query"), &key = *call.at("key"), &value = *call.at("value");
  const Argument& mask = *call.at("mask");
  const std::string& layout = call.at("layout")->json;
  const int64_t heads = call.at("heads")->number, mode = call.at("mode")->number;
  require_one_type(query, key);
  require_one_type(query, value);
  require(1 <= heads && heads <= 256, "there must be 1 to 256 heads");
  require(0 < call.at("kept")->number && call.at("kept")->number <= 1, "keepProb must be in (0, 1]");
  require(!call.at("padding")->is_given(), "paddingMask is not supported");
  if (layout == json("TND")) {
    check_packed_sequences(query, *call.at("query_ends"));
    check_packed_sequences(key, *call.at("key_ends"));
  }
  if (const size_t axis = layout.find('N'); axis != std::string::npos) {
    // The layout is in quotes.
    require(query.size(axis - 1) == heads, "headNum must be the query's number of heads");
    require(heads % key.size(axis - 1) == 0, "the query's heads must be a multiple of the key's");
    require(value.size(-1) <= key.size(-1) && key.size(-1) == query.size(-1) && query.size(-1) <= 768,
            "a head's width is at most 768, and the value's at most the key's");
  }
  if (mask.is_given()) {
    require(mask.type == ACL_BOOL || mask.type == ACL_UINT8, "the mask must be bool or uint8");
    require(mode < 2 || mask.sizes == std::vector<int64_t>{2048, 2048}, "this sparseMode needs a 2048 x 2048 mask");
  }
}

void check_grouped_product(const Arguments& call) {
  require(call.at("lefts")->items.size() == 1 && call.at("rights")->items.size() == 1, "lists are not emulated");
  const Argument &left = *call.at("lefts")->items[0], &right = *call.at("rights")->items[0];
  const Argument& groups = *call.at("groups");
  const bool divides_inner_axis = call.at("divided_axis")->number == 2;
  require_one_type(left, right);
  require(groups.type == ACL_INT64 && groups.dimensions() == 1, "groupList must be int64, with one dimension");
  require(0 < groups.size(0) && groups.size(0) <= 1024, "there must be 1 to 1024 groups");
  require(left.dimensions() == 2 && right.dimensions() == (divides_inner_axis ? 2 : 3), "wrong dimensions");
  require(is_transposed(left) == divides_inner_axis, "x must be transposed in groupType 2, and only then");
  require(!(divides_inner_axis && is_transposed(right)), "weight cannot be transposed in groupType 2");
  for (const Argument* factor : {&left, &right}) {
    require(factor->size(is_transposed(*factor) ? -2 : -1) < 65'536, "the last axis in memory must be below 65536");
  }
}

void check_permute(const Arguments& call) {
  const Argument &tokens = *call.at("tokens"), &choices = *call.at("choices");
  require(tokens.dimensions() == 2 && !call.at("is_padded")->number, "the tokens must be 2-dimensional, and not padded");
  require(choices.type == ACL_INT32 || choices.type == ACL_INT64, "the indices must be int32 or int64");
  require(choices.dimensions() <= 2 && choices.size(0) == tokens.size(0), "the indices must be [tokens, topK]");
  const int64_t per_token = choices.dimensions() == 2 ? choices.size(1) : 1;
  require(per_token <= 512, "topK must be at most 512");
  require(per_token * choices.size(0) < 16'777'215, "there must be fewer than 16777215 indices");
}

void check_unpermute(const Arguments& call) {
  const Argument &rows = *call.at("rows"), &places = *call.at("places"), &weights = *call.at("weights");
  require(rows.dimensions() == 2 && !call.at("is_padded")->number, "the tokens must be 2-dimensional, and not padded");
  require(places.type == ACL_INT32 && places.sizes == std::vector{rows.size(0)},
          "sortedIndices must be int32, with one for each row");
  if (weights.is_given()) {
    require(weights.dimensions() == 2 && weights.size(0) * weights.size(1) == rows.size(0), "probs must be [tokens, topK]");
    require(weights.size(1) <= 512, "topK must be at most 512");
  }
}

struct FusedOperator {
  // What torch_npu calls it, and EMULATED_NPU_REFUSED_OP too.
  std::string name;
  void (*check)(const Arguments&);
  bool is_in_first_generation = false;
};

const std::map<std::string, FusedOperator> kFused = {
    {"RmsNorm", {"npu_rms_norm", check_rms_norm, true}},
    {"RotaryPositionEmbedding", {"npu_rotary_mul", check_rotary, true}},
    {"RotaryPositionEmbeddingV2", {"npu_rotary_mul", check_rotary, true}},
    {"GeGluV3", {"npu_geglu", check_gate, true}},
    {"SwiGlu", {"npu_swiglu", check_gate}},
    {"CrossEntropyLoss", {"npu_cross_entropy_loss", check_cross_entropy}},
    {"FlashAttentionScore", {"npu_fusion_attention", check_attention}},
    {"FlashAttentionVarLenScore", {"npu_fusion_attention", check_attention}},
    {"GroupedMatmulV5", {"npu_grouped_matmul", check_grouped_product}},
    {"MoeTokenPermute", {"npu_moe_token_permute", check_permute}},
    {"MoeTokenUnpermute", {"npu_moe_token_unpermute", check_unpermute}},
};

}  // namespace

std::string refusal(const std::string& name, const Arguments& arguments, const Argument* first, uint64_t types) {
  try {
    for (const auto& [_, argument] : arguments) {
      if (argument->is_tensor()) check_any_tensor(*argument);
    }
    if (first) require(types >> first->type & 1, "it takes no tensor of aclDataType " + std::to_string(first->type));
    if (const auto fused = kFused.find(name); fused != kFused.end()) {
      require(fused->second.is_in_first_generation || !is_first_generation(), "this chip does not have it");
      require(setting("EMULATED_NPU_REFUSED_OP") != fused->second.name, "EMULATED_NPU_REFUSED_OP names it");
      fused->second.check(arguments);
    }
  } catch (const std::logic_error& reason) {
    return reason.what();
  }
  return "";
}
