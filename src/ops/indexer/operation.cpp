#include <algorithm>
#include <array>

#include "ops/families.h"
#include "ops/family_operation.h"
#include "ops/indexer/arguments.h"
#include "ops/indexer/launcher.h"

namespace kiln::indexer {
namespace {

struct QueryBucket {
  const char* name;
  int requests;
  int q_len;  // of its workload. For all but the last, also the most that a request has on average
};

constexpr std::array<QueryBucket, 3> kBuckets = {{{"q1", 32, 1}, {"q4", 32, 4}, {"long", 1, 1024}}};
constexpr int kWorkloadKvLen = 32768;

class Indexer final : public FamilyOperation<Descriptor, kiln_indexer_args> {
 public:
  explicit Indexer(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 2; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    std::vector<Bucket> buckets;
    for (const QueryBucket& bucket : kBuckets) {
      const Json requests = {
          {"count", bucket.requests}, {"q", bucket.q_len}, {"kv", kWorkloadKvLen}};
      buckets.push_back({bucket.name, {{"batch", Json::array({requests})}}});
    }
    return buckets;
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : indexer::candidates(parsed(), kBuckets.at(bucket).q_len, target)) {
      configs.push_back(to_config(tiles));
    }
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    return kernel_specs(parsed(), legal_tiles(parsed(), config, target));
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return make_launcher(parsed(), legal_tiles(parsed(), config, target), loaded, target);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    const std::int64_t requests = batch.max_requests > 0 ? batch.max_requests : batch.max_tokens;
    const auto holds = [&](const QueryBucket& each) {
      return batch.max_tokens <= requests * each.q_len;
    };
    return std::find_if(kBuckets.begin(), kBuckets.end() - 1, holds) - kBuckets.begin();
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    return indexer::workspace_bytes(limits.max_tokens);
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Indexer>(descriptor);
}

}  // namespace kiln::indexer
