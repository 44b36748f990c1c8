// The operations of sparse attention against their references, and against themselves bit for bit.
#include <kiln/sparse.h>

#include <algorithm>
#include <map>
#include <span>

#include "tests/gpu/cases.h"
#include "tests/support/sparse_descriptors.h"

namespace kiln::test {
namespace {

struct SparseFixture : GpuFixture {
  // `only` names the edge workloads to run; empty, it stands for all.
  void check_edges(std::span<const char* const> texts,
                   const std::vector<std::string>& only = {}) const {
    std::vector<Json> descriptors;
    for (const char* text : texts) descriptors.push_back(Json::parse(text));
    check_cases(*this, descriptors, Coverage::kEveryCandidate,
                [&](const Subject& each, std::size_t) {
                  std::vector<Json> workloads = edge_workloads(*each.operation);
                  std::erase_if(workloads, [&](const Json& workload) {
                    return !only.empty() &&
                           std::ranges::count(only, workload.at("name").get<std::string>()) == 0;
                  });
                  REQUIRE((only.empty() || workloads.size() == only.size()));
                  check_configs(each, workloads);
                });
  }

  // Among runs, and among the configs that use one kind of tensor core instruction.
  template <typename Word, typename Args>
  void check_same_bits(const char* descriptor, const char* workload,
                       const DLTensor* Args::* output) const {
    const Subject all = subject(Json::parse(descriptor), Coverage::kEveryCandidate);
    compile({all});
    const Job work = job(*all.operation, Json::parse(workload));
    std::map<int, std::vector<Word>> first_of_kind;
    for (const Config& config : all.configs) {
      INFO(descriptor << config.dump());
      const LoadedOperation operation = load(all, config);
      for (int run = 0; run < 2; ++run) {
        work.poison(stream());
        work.enqueue(operation, {.handle = stream()});
        const std::vector<Word> bits = download<Word>(*(work.args<Args>().*output));
        const bool same = first_of_kind.emplace(config.at("wgmma"), bits).first->second == bits;
        CHECK(same);
      }
    }
    check_output(work);
  }
};

}  // namespace

TEST_CASE_METHOD(SparseFixture, "every top-k candidate is exact", "[top_k][edges]") {
  check_edges(kTopKs);
}

TEST_CASE_METHOD(SparseFixture, "top-k keeps to its tensors", "[top_k][sanitizer]") {
  check_edges(std::span(kTopKs).subspan(2, 2), {"1-column", "ragged", "ties"});
}

TEST_CASE_METHOD(SparseFixture, "every indexer candidate is right", "[indexer][edges]") {
  check_edges(kIndexers);
}

TEST_CASE_METHOD(SparseFixture, "the indexer keeps to its tensors", "[indexer][sanitizer]") {
  check_edges(std::span(kIndexers).first(3), {"no-keys", "around-steps", "few-columns"});
}

TEST_CASE_METHOD(SparseFixture, "an index score does not depend on its tile", "[indexer][bits]") {
  for (const char* descriptor : std::span(kIndexers).first(3)) {
    check_same_bits<unsigned>(descriptor,
                              R"({"batch": [{"q": 300, "kv": 3000}, {"q": 1, "kv": 999}]})",
                              &kiln_indexer_args::scores);
  }
}

TEST_CASE_METHOD(SparseFixture, "sparse attention is right when blocks take whole tokens",
                 "[attention][whole_tokens]") {
  const Json descriptor = Json::parse(R"({"op": "attention", "q_heads": 6, "kv_heads": 2,
    "head_dim": 64, "page_size": 16, "sparse_block": 4})");
  const Subject served = subject(descriptor, Coverage::kServing);
  compile({served});
  check_configs(served, {Json::parse(R"({"batch": [{"q": 1, "kv": 900}, {"count": 7, "q": 601,
    "kv": 700}], "options": {"selected_blocks": 70, "lse": true}})")});
}

TEST_CASE_METHOD(SparseFixture, "every two-phase prefill candidate is right",
                 "[sparse_prefill][edges]") {
  check_edges(kSparsePrefills);
}

TEST_CASE_METHOD(SparseFixture, "every swept prefill candidate is right",
                 "[sparse_prefill][edges]") {
  check_edges(kSweptPrefills);
}

TEST_CASE_METHOD(SparseFixture, "the sparse prefills keep to their tensors",
                 "[sparse_prefill][sanitizer]") {
  check_edges(std::span(kSparsePrefills).subspan(1, 1), {"no-keys", "graph-padding"});
  check_edges(std::span(kSweptPrefills).subspan(1, 1), {"no-keys", "graph-padding"});
}

TEST_CASE_METHOD(SparseFixture, "the order of claims changes no bit", "[sparse_prefill][bits]") {
  check_same_bits<unsigned short>(kSparsePrefills[0], R"({"batch": [{"q": 600, "kv": 4000}]})",
                                  &kiln_sparse_prefill_args::out);
}

}  // namespace kiln::test
