// The host's side of templates/moe/route.cuh.
#pragma once

#include <kiln/moe.h>

#include <vector>

#include "descriptor/tensor.h"
#include "moe/params.h"
#include "ops/moe/descriptor.h"

namespace kiln::moe {

inline std::vector<Constant> routing_constants(const Routing& routing, int local_experts,
                                               int shared_experts) {
  return {{"kExperts", routing.experts},    {"kTopK", routing.top_k},
          {"kSigmoid", routing.sigmoid},    {"kRenormalize", routing.renormalize},
          {"kGroups", routing.groups},      {"kTopGroups", routing.top_groups},
          {"kLocalExperts", local_experts}, {"kSharedExperts", shared_experts}};
}

inline std::vector<Constant> routing_constants(const Descriptor& descriptor) {
  return routing_constants(descriptor.routing, descriptor.local_experts, descriptor.shared_experts);
}

inline Scalar scalar_of(DLDataType type) {
  if (type.code == kDLInt) return type.bits == 64 ? Scalar::kInt64 : Scalar::kInt32;
  if (type.code == kDLBfloat) return Scalar::kBf16;
  return type.bits == 32 ? Scalar::kFloat32 : Scalar::kFp16;
}

inline RoutingMatrix routing_matrix(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  return {address_of(*tensor), stride_of(*tensor, 0), stride_of(*tensor, 1),
          scalar_of(tensor->dtype)};
}

inline RouteParams route_params(const Routing& routing, const kiln_route_args& args) {
  RouteParams params{};
  params.logits = routing_matrix(args.router_logits);
  params.ids = routing_matrix(args.expert_ids);
  params.weights = routing_matrix(args.expert_weights);
  if (args.router_bias != nullptr) {
    params.bias = address_of<const float>(*args.router_bias);
    params.bias_stride = stride_of(*args.router_bias, 0);
  }
  params.scale = static_cast<float>(routing.scale);
  return params;
}

inline RouteParams route_params(const Descriptor& descriptor, const kiln_moe_args& args) {
  RouteParams params = route_params(descriptor.routing, {.size = sizeof(kiln_route_args),
                                                         .router_logits = args.router_logits,
                                                         .router_bias = args.router_bias,
                                                         .expert_ids = args.expert_ids,
                                                         .expert_weights = args.expert_weights});
  params.shared_weights = routing_matrix(args.shared_weights);
  if (args.expert_map != nullptr) {
    params.expert_map = address_of<const int>(*args.expert_map);
    params.expert_map_stride = stride_of(*args.expert_map, 0);
  }
  return params;
}

}  // namespace kiln::moe
