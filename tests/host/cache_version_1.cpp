// The v1 files in tests/data are as first released. They are never written again: every
// later release must pass these tests with them. Their kernels are real, and their tuning record is
// made up.

#include <xxhash.h>

#include <tuple>

#include "cache/import.h"
#include "cache/searches.h"
#include "cache/verify.h"
#include "search/tree.h"
#include "tests/host/cache_cli.h"

namespace kiln::test {

TEST_CASE_METHOD(CacheFixture, "a cache and a bundle of version 1 open whole", "[cache]") {
  const std::filesystem::path data = bin_folder() / "../tests/data";
  SECTION("as the cache") { std::filesystem::copy_file(data / "cache-v1.db", path); }
  SECTION("as a layer") { layers = {data / "cache-v1.db"}; }
  SECTION("imported") { cache::import_bundle({path}, data / "cache-v1.bundle"); }
  if (layers.empty()) CHECK(cache::verify(path).clean());

  const cache::Store store = open();
  const auto hash = [](const std::string& bytes) {
    return XXH3_64bits(bytes.data(), bytes.size());
  };
  const std::string descriptor = R"({"dtype":"bf16","op":"merge","q_heads":8,"value_dim":64})";
  using Row = std::tuple<std::string, std::string, int, std::uint64_t>;
  std::vector<Row> rows;
  for (const std::string& key : keys_in(store)) {
    const auto [info, code] = store.find_binary(key).value();
    const auto [source, compiler_log] = store.find_provenance(key).value();
    rows.emplace_back(key, info.arch, info.registers, hash(code + source + compiler_log));
    CHECK(info.entry == "merge_parts");
    CHECK(info.compiler_version == "13.0");
    CHECK(info.descriptor == descriptor);
  }
  const std::vector<Row> written = {
      {"282984409089bf9c5ea607ea5b93d395", "sm_90a", 55, 0xd4fd49773869feee},
      {"6cac822512585e5b0d5502aec58d0b5d", "sm_80", 55, 0x1bd87d669ea0f48a},
      {"9ba1ef61d227c7d7d4688944099510f6", "sm_80", 47, 0xddf9065473517828},
      {"ec277b5f533764265b2aef9b323bf21e", "sm_90a", 48, 0x93f84a9169848e48},
  };
  CHECK(rows == written);

  const cache::TuningRecord record =
      store.find_tuning({descriptor, "t256", "Test GPU", 132, "1"}).value();
  CHECK(record.config == R"({"parts_in_flight":4})");
  CHECK(record.time_us == 2.5);
  CHECK(record.floor_us == 0.125);
  CHECK(Json::parse(record.candidates).at(0)["outcome"] == "passed");
  CHECK(record.created_unix_s == 1798228326);
  CHECK(open().put_binary(sample_binary("later"), {}));
  CHECK(faults.empty());
}

TEST_CASE_METHOD(CacheFixture, "a search of version 1 opens whole", "[cache]") {
  std::filesystem::copy_file(bin_folder() / "../tests/data/search-v1.db", path);
  CHECK(cache::verify(path).clean());
  const cache::StoredSearch stored = cache::SearchStore(path).list().at(0);
  const search::Tree tree = search::parse_tree(stored.key, stored.tree);
  CHECK(stored.key.bucket == "r256");
  CHECK(tree.attempts.size() == 19);
  CHECK(tree.attempts[3].summary() == "not run: spills 476 B");
  CHECK(tree.label(tree.ranking()[0]) == "staged_vectors=2");
  CHECK(tree.plans.at(2).text == "Vary vectors");
}

}  // namespace kiln::test
