#include "ops/families.h"

#include <fmt/ranges.h>

#include <array>
#include <ranges>
#include <string_view>

#include "ops/dense_gemm/operation.h"
#include "ops/edits.h"
#include "ops/placement/operation.h"
#include "ops/repack/operation.h"
#include "ops/row_gather/operation.h"
#include "support/error.h"

namespace kiln {
namespace {

struct Family {
  std::string_view op;
  std::unique_ptr<Operation> (*make)(const Json&);
};

constexpr std::array kFamilies = {Family{"attention", attention::make_operation},
                                  Family{"mla", mla::make_operation},
                                  Family{"indexer", indexer::make_operation},
                                  Family{"top_k", top_k::make_operation},
                                  Family{"sparse_prefill", sparse_prefill::make_operation},
                                  Family{"append", append::make_operation},
                                  Family{"merge", merge::make_operation},
                                  Family{"delta_rule", delta_rule::make_operation},
                                  Family{"kda", delta_rule::make_operation},
                                  Family{"moe", moe::make_operation},
                                  Family{"placement", placement::make_operation},
                                  Family{"row_gather", row_gather::make_operation},
                                  Family{"attn_res", attn_res::make_operation},
                                  Family{"attn_res_summary", attn_res::make_summary_operation},
                                  Family{"mhc", mhc::make_operation},
                                  Family{"hyper_connection", hyper_connection::make_operation},
                                  Family{"route", route::make_operation},
                                  Family{"grouped_gemm", grouped_gemm::make_operation},
                                  Family{"gemm", dense_gemm::make_operation},
                                  Family{"mamba", mamba::make_operation},
                                  Family{"short_conv", short_conv::make_operation},
                                  Family{"repack", repack::make_operation}};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  const auto ops = kFamilies | std::views::transform(&Family::op);
  if (!descriptor.is_object()) {
    fail(KILN_INVALID_ARGUMENT, "a descriptor is a JSON object whose \"op\" is one of {}; got {}",
         ops, descriptor.type_name());
  }
  const auto op = descriptor.find("op");
  if (op == descriptor.end() || !op->is_string()) {
    fail(KILN_INVALID_ARGUMENT, "the descriptor needs the field \"op\": set it to one of {}", ops);
  }
  for (const Family& family : kFamilies) {
    if (op->get_ref<const std::string&>() == family.op) {
      return make_editable(family.make(descriptor));
    }
  }
  fail(KILN_INVALID_ARGUMENT, "\"op\" is {:.80}: use one of {}", op->dump(), ops);
}

}  // namespace kiln
