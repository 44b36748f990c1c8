#include "reference/problem.h"

#include <string_view>

#include "ops/route/descriptor.h"
#include "reference/append_problem.h"
#include "reference/attention_problem.h"
#include "reference/attn_res_problem.h"
#include "reference/delta_rule_problem.h"
#include "reference/gemm_problem.h"
#include "reference/grouped_gemm_problem.h"
#include "reference/hyper_connection_problem.h"
#include "reference/indexer_problem.h"
#include "reference/mamba_problem.h"
#include "reference/merge_problem.h"
#include "reference/mhc_problem.h"
#include "reference/mla_problem.h"
#include "reference/moe_problem.h"
#include "reference/placement_problem.h"
#include "reference/route_problem.h"
#include "reference/row_gather_problem.h"
#include "reference/short_conv_problem.h"
#include "reference/sparse_prefill_problem.h"
#include "reference/top_k_problem.h"
#include "support/error.h"

namespace kiln {
namespace {

struct Family {
  std::string_view op;
  std::unique_ptr<Problem> (*make_problem)(const Json& descriptor, const Json& workload,
                                           const KernelLoader& load);
  std::vector<Json> (*edge_workloads)(const Json& descriptor);
  std::vector<KernelSpec> (*kernels)(const Json& descriptor);
  Limits (*limits)(const Json& workload);
};

constexpr Family kAttention{
    .op = "attention",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_attention_problem(attention::parse_descriptor(descriptor),
                                                   reference::parse_attention_workload(workload),
                                                   load);
        },
    .edge_workloads =
        [](const Json& descriptor) {
          return reference::attention_edge_workloads(attention::parse_descriptor(descriptor));
        },
    .kernels =
        [](const Json& descriptor) {
          return reference::attention_kernels(attention::parse_descriptor(descriptor));
        },
    .limits =
        [](const Json& workload) { return reference::parse_attention_workload(workload).limits(); },
};

constexpr Family kMla{
    .op = "mla",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_mla_problem(mla::parse_descriptor(descriptor),
                                             reference::parse_mla_workload(workload), load);
        },
    .edge_workloads =
        [](const Json& descriptor) {
          return reference::mla_edge_workloads(mla::parse_descriptor(descriptor));
        },
    .kernels =
        [](const Json& descriptor) {
          return reference::mla_kernels(mla::parse_descriptor(descriptor));
        },
    .limits = [](const Json& workload) { return reference::parse_mla_workload(workload).limits(); },
};

constexpr Family kDeltaRule{
    .op = "delta_rule",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_delta_rule_problem(delta_rule::parse_descriptor(descriptor),
                                                    reference::parse_delta_rule_workload(workload),
                                                    load);
        },
    .edge_workloads =
        [](const Json& descriptor) {
          return reference::delta_rule_edge_workloads(delta_rule::parse_descriptor(descriptor));
        },
    .kernels =
        [](const Json& descriptor) {
          return reference::delta_rule_kernels(delta_rule::parse_descriptor(descriptor));
        },
    .limits =
        [](const Json& workload) {
          return reference::parse_delta_rule_workload(workload).limits();
        },
};

constexpr Family kIndexer{
    .op = "indexer",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_indexer_problem(indexer::parse_descriptor(descriptor),
                                                 reference::parse_indexer_workload(workload), load);
        },
    .edge_workloads = [](const Json&) { return reference::indexer_edge_workloads(); },
    .kernels =
        [](const Json& descriptor) {
          return reference::indexer_kernels(indexer::parse_descriptor(descriptor));
        },
    .limits =
        [](const Json& workload) { return reference::parse_indexer_workload(workload).limits(); },
};

constexpr Family kTopK{
    .op = "top_k",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_top_k_problem(top_k::parse_descriptor(descriptor),
                                               reference::parse_top_k_workload(workload), load);
        },
    .edge_workloads =
        [](const Json& descriptor) {
          return reference::top_k_edge_workloads(top_k::parse_descriptor(descriptor));
        },
    .kernels = [](const Json&) { return reference::top_k_kernels(); },
    .limits =
        [](const Json& workload) { return reference::parse_top_k_workload(workload).limits(); },
};

constexpr Family kSparsePrefill{
    .op = "sparse_prefill",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_sparse_prefill_problem(
              sparse_prefill::parse_descriptor(descriptor),
              reference::parse_attention_workload(workload), load);
        },
    .edge_workloads =
        [](const Json& descriptor) {
          return reference::sparse_prefill_edge_workloads(
              sparse_prefill::parse_descriptor(descriptor));
        },
    .kernels =
        [](const Json& descriptor) {
          return reference::attention_kernels(
              sparse_prefill::parse_descriptor(descriptor).attention);
        },
    .limits = kAttention.limits,
};

// For a reference that runs on the host.
std::vector<KernelSpec> no_kernels(const Json& /*descriptor*/) { return {}; }

constexpr Family kAppend{
    .op = "append",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader&) {
          return reference::make_append_problem(append::parse_descriptor(descriptor),
                                                reference::parse_append_workload(workload));
        },
    .edge_workloads = [](const Json&) { return reference::append_edge_workloads(); },
    .kernels = no_kernels,
    .limits =
        [](const Json& workload) { return reference::parse_append_workload(workload).limits(); },
};

constexpr Family kMerge{
    .op = "merge",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader&) {
          return reference::make_merge_problem(merge::parse_descriptor(descriptor),
                                               reference::parse_merge_workload(workload));
        },
    .edge_workloads = [](const Json&) { return reference::merge_edge_workloads(); },
    .kernels = no_kernels,
    .limits =
        [](const Json& workload) { return reference::parse_merge_workload(workload).limits(); },
};

constexpr Family kMoe{
    .op = "moe",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_moe_problem(moe::parse_descriptor(descriptor),
                                             reference::parse_moe_workload(workload), load);
        },
    .edge_workloads =
        [](const Json& descriptor) {
          return reference::moe_edge_workloads(moe::parse_descriptor(descriptor));
        },
    .kernels =
        [](const Json& descriptor) {
          return reference::moe_kernels(moe::parse_descriptor(descriptor));
        },
    .limits = [](const Json& workload) { return reference::parse_moe_workload(workload).limits(); },
};

constexpr Family kPlacement{
    .op = "placement",
    .make_problem = reference::make_placement_problem,
    .edge_workloads = reference::placement_edge_workloads,
    .kernels = no_kernels,
    .limits = reference::placement_limits,
};

constexpr Family kRowGather{
    .op = "row_gather",
    .make_problem = reference::make_row_gather_problem,
    .edge_workloads = reference::row_gather_edge_workloads,
    .kernels = no_kernels,
    .limits = reference::row_gather_limits,
};

constexpr Family kAttnRes{
    .op = "attn_res",
    .make_problem = reference::make_attn_res_problem,
    .edge_workloads = reference::attn_res_edge_workloads,
    .kernels =
        [](const Json& descriptor) { return reference::residual_kernels("attn_res", descriptor); },
    .limits = reference::residual_limits,
};

constexpr Family kAttnResSummary{
    .op = "attn_res_summary",
    .make_problem = reference::make_attn_res_summary_problem,
    .edge_workloads = reference::attn_res_summary_edge_workloads,
    .kernels =
        [](const Json& descriptor) { return reference::residual_kernels("attn_res", descriptor); },
    .limits = reference::residual_limits,
};

constexpr Family kMhc{
    .op = "mhc",
    .make_problem = reference::make_mhc_problem,
    .edge_workloads = reference::mhc_edge_workloads,
    .kernels =
        [](const Json& descriptor) { return reference::residual_kernels("mhc", descriptor); },
    .limits = reference::residual_limits,
};

constexpr Family kHyperConnection{
    .op = "hyper_connection",
    .make_problem = reference::make_hyper_connection_problem,
    .edge_workloads = reference::hyper_connection_edge_workloads,
    .kernels =
        [](const Json& descriptor) {
          return reference::residual_kernels("hyper_connection", descriptor);
        },
    .limits = reference::residual_limits,
};

constexpr Family kRoute{
    .op = "route",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader&) {
          return reference::make_route_problem(route::parse_descriptor(descriptor),
                                               reference::parse_moe_workload(workload));
        },
    .edge_workloads = [](const Json&) { return reference::route_edge_workloads(); },
    .kernels = no_kernels,
    .limits = kMoe.limits,
};

constexpr Family kGemm{
    .op = "gemm",
    .make_problem = reference::make_gemm_problem,
    .edge_workloads = reference::gemm_edge_workloads,
    .kernels = reference::gemm_kernels,
    .limits = reference::gemm_limits,
};

constexpr Family kGroupedGemm{
    .op = "grouped_gemm",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_grouped_gemm_problem(
              grouped_gemm::parse_descriptor(descriptor),
              reference::parse_grouped_gemm_workload(workload), load);
        },
    .edge_workloads =
        [](const Json& descriptor) {
          return reference::grouped_gemm_edge_workloads(grouped_gemm::parse_descriptor(descriptor));
        },
    .kernels =
        [](const Json& descriptor) {
          return reference::grouped_gemm_kernels(grouped_gemm::parse_descriptor(descriptor));
        },
    .limits =
        [](const Json& workload) {
          const grouped_gemm::Descriptor descriptor =
              grouped_gemm::parse_descriptor(workload_descriptor(workload));
          return Limits{.max_tokens =
                            reference::parse_grouped_gemm_workload(workload).rows(descriptor)};
        },
};

constexpr Family kMamba{
    .op = "mamba",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_mamba_problem(mamba::parse_descriptor(descriptor),
                                               reference::parse_mamba_workload(workload), load);
        },
    .edge_workloads = [](const Json&) { return reference::mamba_edge_workloads(); },
    .kernels =
        [](const Json& descriptor) {
          return reference::mamba_kernels(mamba::parse_descriptor(descriptor));
        },
    .limits =
        [](const Json& workload) {
          return reference::parse_mamba_workload(workload).batch.limits();
        },
};

constexpr Family kShortConv{
    .op = "short_conv",
    .make_problem =
        [](const Json& descriptor, const Json& workload, const KernelLoader& load) {
          return reference::make_short_conv_problem(short_conv::parse_descriptor(descriptor),
                                                    reference::parse_short_conv_workload(workload),
                                                    load);
        },
    .edge_workloads = [](const Json&) { return reference::short_conv_edge_workloads(); },
    .kernels =
        [](const Json& descriptor) {
          return reference::short_conv_kernels(short_conv::parse_descriptor(descriptor));
        },
    .limits =
        [](const Json& workload) {
          return reference::parse_short_conv_workload(workload).batch.limits();
        },
};

const Family& family_of(const Json& descriptor) {
  const Json& op = descriptor.at("op");
  for (const Family* family : {&kAttention,
                               &kMla,
                               &kIndexer,
                               &kTopK,
                               &kSparsePrefill,
                               &kAppend,
                               &kMerge,
                               &kDeltaRule,
                               &kMamba,
                               &kShortConv,
                               &kMoe,
                               &kRoute,
                               &kGroupedGemm,
                               &kAttnRes,
                               &kAttnResSummary,
                               &kMhc,
                               &kHyperConnection,
                               &kGemm,
                               &kPlacement,
                               &kRowGather}) {
    if (op.is_string() && op.get<std::string>() == family->op) return *family;
  }
  if (op == "kda") return kDeltaRule;
  if (op == "repack") {
    fail(
        KILN_UNSUPPORTED,
        "\"repack\" has no reference of its own, since only Kiln's kernels read what it writes; "
        "check a \"moe\" or \"grouped_gemm\" descriptor with the same weights, which repacks them");
  }
  fail(KILN_UNSUPPORTED, "Kiln has no reference for the op {}", op.dump());
}

// Of a row without an "op".
std::string implied_op(const Json& workload) {
  if (workload.contains("latent_dim")) return "mla";
  if (workload.contains("tokens") || workload.contains("experts")) return "moe";
  if (workload.contains("heads")) return "delta_rule";
  return "attention";
}

}  // namespace

std::unique_ptr<Problem> make_problem(const Operation& operation, const Json& workload,
                                      const KernelLoader& load) {
  return family_of(operation.descriptor()).make_problem(operation.descriptor(), workload, load);
}

std::vector<Json> edge_workloads(const Operation& operation) {
  return family_of(operation.descriptor()).edge_workloads(operation.descriptor());
}

std::vector<KernelSpec> reference_kernels(const Operation& operation) {
  return family_of(operation.descriptor()).kernels(operation.descriptor());
}

Json workload_descriptor(const Json& workload) {
  if (!workload.is_object()) {
    fail(KILN_INVALID_ARGUMENT, "a workload is a JSON {}; give an object", workload.type_name());
  }
  Json descriptor = workload;
  for (const char* field : {"name", "group", "batch", "tokens", "options"}) descriptor.erase(field);
  descriptor.emplace("op", implied_op(workload));
  return descriptor;
}

Limits workload_limits(const Json& workload) {
  return family_of(workload_descriptor(workload)).limits(workload);
}

}  // namespace kiln
