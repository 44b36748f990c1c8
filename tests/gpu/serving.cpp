// The expert placement and the row gather against their references, which they must equal.
#include <kiln/placement.h>
#include <kiln/row_gather.h>

#include <algorithm>
#include <span>

#include "tests/gpu/cases.h"
#include "tests/support/refusal.h"
#include "tests/support/serving_descriptors.h"

namespace kiln::test {
namespace {

struct ServingFixture : GpuFixture {
  void check_edges(std::span<const char* const> texts, Coverage coverage) const {
    std::vector<Json> descriptors;
    for (const char* text : texts) descriptors.push_back(Json::parse(text));
    check_cases(*this, descriptors, coverage, [&](const Subject& each, std::size_t) {
      check_configs(each, edge_workloads(*each.operation));
    });
  }

  void check_replays(const char* descriptor, const char* workload, int redraws) const {
    INFO(descriptor << workload);
    const LoadedOperation operation = serve(descriptor);
    const Job replayed = job(operation.operation(), Json::parse(workload));
    // Twice, so that a run meets the workspace and the tail of the one before.
    const Graph graph(stream(), [&] {
      replayed.enqueue(operation, {stream()});
      replayed.enqueue(operation, {stream()});
    });
    for (int seed = 1; seed <= redraws; ++seed) {
      CAPTURE(seed);
      replayed.problem->redraw(seed, stream());
      replayed.problem->poison_outputs(stream());
      graph.launch(stream());
      check_output(replayed);
    }
  }
};

}  // namespace

TEST_CASE_METHOD(ServingFixture, "every placement candidate is exact", "[placement][edges]") {
  check_edges(kPlacements, Coverage::kEveryCandidate);
}

TEST_CASE_METHOD(ServingFixture, "a placement keeps to its tensors", "[placement][sanitizer]") {
  check_edges(std::span(kPlacements).subspan(4, 1), Coverage::kServing);
}

TEST_CASE_METHOD(ServingFixture, "a graph replays a placement with other routing", "[placement]") {
  for (const char* descriptor : std::span(kPlacements).first(2)) {
    check_replays(descriptor, R"({"tokens": 2, "options": {"ragged": true}})", 20);
    check_replays(descriptor, R"({"tokens": 900, "options": {"routing": "ties"}})", 10);
    check_replays(descriptor, R"({"tokens": 4099, "options": {"ragged": true}})", 10);
  }
}

TEST_CASE_METHOD(ServingFixture, "a placement takes the most pairs", "[placement]") {
  check_replays(kPlacements[3], R"({"tokens": 524288, "options": {"routing": "one_rank"}})", 1);
}

TEST_CASE_METHOD(ServingFixture, "a placement ends whatever the counts", "[placement][sanitizer]") {
  const LoadedOperation operation = serve(kPlacements[4]);
  const Job work = job(operation.operation(), {{"tokens", 700}});
  const auto& args = work.args<kiln_placement_args>();
  const auto counts = reinterpret_cast<CUdeviceptr>(address_of(*args.counts));
  for (const unsigned count : {0x7fffffffU, 0x03000001U, 0x00c0ffeeU}) {
    check(driver().cuMemsetD32Async(counts, count, 231 * 40 + 100, stream()), "a memset");
    work.enqueue(operation, {stream()});
    const std::vector<int> ranks = download<int>(*args.dest_ranks);
    CHECK(std::ranges::all_of(ranks, [](int rank) { return rank >= -1 && rank < 77; }));
  }
}

TEST_CASE_METHOD(ServingFixture, "every row gather candidate is exact", "[row_gather][edges]") {
  check_edges(kRowGathers, Coverage::kEveryCandidate);
}

TEST_CASE_METHOD(ServingFixture, "a row gather keeps to its tensors", "[row_gather][sanitizer]") {
  check_edges(std::span(kRowGathers).first(3), Coverage::kServing);
}

TEST_CASE_METHOD(ServingFixture, "a graph replays a gather with other tokens and another table",
                 "[row_gather]") {
  check_replays(kRowGathers[1], R"({"tokens": 300, "options": {"requests": 9, "ragged": true,
    "table_mib": 1, "scales": "e8m0"}})",
                4);
}

TEST_CASE_METHOD(ServingFixture, "a gather reads rows past 4 GiB", "[row_gather][large]") {
  check_replays(kRowGathers[0], R"({"tokens": 64, "options": {"table_mib": 4608}})", 1);
}

TEST_CASE_METHOD(ServingFixture, "a gather refuses a table that is not all pinned",
                 "[row_gather]") {
  const LoadedOperation operation = serve(kRowGathers[0]);
  const Job work = job(operation.operation(), {{"tokens", 4}});
  auto args = work.args<kiln_row_gather_args>();
  DLTensor table = *args.table;
  args.table = &table;
  const auto run = [&] { operation.run(&args, nullptr, 0, {stream()}); };

  table.device.device_type = kDLCPU;
  work.poison(stream());
  run();
  check_output(work);

  std::int64_t shape[] = {1 << 30,
                          table.shape[1]};  // it starts in pinned memory, but ends far beyond
  table.shape = shape;
  CHECK_REFUSED(run(), invalid("table", "pinned"));

  alignas(16) char pageable[320] = {};
  shape[0] = 1;
  table.data = pageable;
  CHECK_REFUSED(run(), invalid("table", "pinned"));
}

}  // namespace kiln::test
