#include "deploy/gpu_share.h"

#include "ops/moe/descriptor.h"
#include "ops/operation.h"
#include "support/error.h"

namespace kiln {
namespace {

// A head that has a selection of its own goes with its KV head. Every rank needs all of the others.
Json selection_share(Json descriptor, int ranks) {
  const char* field = descriptor.contains("sparse_block") ? "q_heads" : "heads";
  if (descriptor.contains(field)) {
    descriptor[field] = divide_or_replicate(descriptor[field], field, ranks);
  }
  return descriptor;
}

Json head_share(Json descriptor, int ranks) {
  if (descriptor.at("op") == "indexer" || descriptor.at("op") == "top_k") {
    return selection_share(std::move(descriptor), ranks);
  }
  if (descriptor.contains("q_heads")) {
    descriptor["q_heads"] = divide_among(descriptor["q_heads"], "q_heads", ranks);
  }
  if (descriptor.contains("kv_heads")) {
    descriptor["kv_heads"] = divide_or_replicate(descriptor["kv_heads"], "kv_heads", ranks);
  }
  return descriptor;
}

Json width_share(Json descriptor, int ranks) {
  const std::int64_t whole = descriptor.at("intermediate");
  if (descriptor.at("weights") == "mxfp4") {
    // Ranks take whole scale groups, and the last are padded with zeros.
    const std::int64_t step = std::int64_t{32} * ranks;
    descriptor["intermediate"] = (whole + step - 1) / step * 32;
    return descriptor;
  }
  if (whole % ranks != 0) {
    fail(KILN_INVALID_ARGUMENT, "intermediate {} does not divide evenly", whole);
  }
  const std::int64_t share = whole / ranks;
  descriptor["intermediate"] = share;
  if (descriptor.at("weights") == "fp8_block128" && ranks > 1 && share % 128 != 0) {
    if (share % 64 != 0) {
      fail(KILN_INVALID_ARGUMENT,
           "shards of {} cut FP8 blocks finer than in half, which --ep avoids", share);
    }
    descriptor["intermediate_block"] = 64;
  }
  return descriptor;
}

// Where the experts do not divide evenly, the first ranks hold one more.
std::vector<Json> expert_shares(const Json& descriptor, int tensor_parallel, int expert_parallel) {
  const Json share = width_share(descriptor, std::max(tensor_parallel / expert_parallel, 1));
  const int experts = descriptor.at("experts");
  std::vector<Json> shares(experts % expert_parallel == 0 ? 1 : 2, share);
  shares.front()["local_experts"] = experts / expert_parallel + 1;
  shares.back()["local_experts"] = experts / expert_parallel;
  return shares;
}

// The operations that load the two projections of a canonical descriptor.
std::vector<Json> repacks_of(const Json& descriptor, const std::string& checkpoint) {
  if (checkpoint.empty()) return {};
  const moe::Descriptor layer = moe::parse_descriptor(descriptor);
  std::vector<Json> repacks;
  for (const gemm::Shape& shape : {layer.gate_up(), layer.down()}) {
    Json& repack = repacks.emplace_back(Json{{"op", "repack"},
                                             {"checkpoint", checkpoint},
                                             {"inputs", shape.depth},
                                             {"outputs", shape.outputs},
                                             {"gated", shape.activation.gated()}});
    for (const char* name : {"dtype", "weights", "group_size"}) repack[name] = descriptor.at(name);
    if (shape.activation.gated()) repack["gate_up_layout"] = descriptor.at("gate_up_layout");
  }
  return repacks;
}

Json canonical(const Json& descriptor) { return make_operation(descriptor)->descriptor(); }

}  // namespace

int divide_among(int whole, const char* field, int ranks) {
  if (whole % ranks != 0) fail(KILN_INVALID_ARGUMENT, "{} {} does not divide evenly", field, whole);
  return whole / ranks;
}

int divide_or_replicate(int whole, const char* field, int ranks) {
  return whole > 0 && ranks % whole == 0 ? 1 : divide_among(whole, field, ranks);
}

Layer gpu_share(const Layer& layer, int tensor_parallel, int expert_parallel) {
  Layer share{.name = layer.name};
  if (layer.divide) {
    for (const Json& descriptor : layer.divide(tensor_parallel)) {
      share.operations.push_back(canonical(descriptor));
    }
  }
  for (const Json& descriptor : layer.operations) {
    if (descriptor.at("op") != "moe") {
      share.operations.push_back(canonical(head_share(descriptor, tensor_parallel)));
      continue;
    }
    for (const Json& experts : expert_shares(descriptor, tensor_parallel, expert_parallel)) {
      share.operations.push_back(canonical(experts));
    }
    for (const Json& repack : repacks_of(share.operations.back(), layer.checkpoint)) {
      share.companions.push_back(canonical(repack));
    }
  }
  for (const Json& descriptor : layer.companions) {
    share.companions.push_back(canonical(head_share(descriptor, tensor_parallel)));
  }
  return share;
}

}  // namespace kiln
