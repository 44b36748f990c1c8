// Searches in a cache. Their table is made by the first one and is no part of the schema's version,
// so a release that does not know it serves from the same file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/connection.h"
#include "cache/rows.h"

namespace kiln::cache {

struct StoredSearch {
  TuningKey key;
  std::string tree;  // JSON; empty if it is damaged
};

bool has_searches(Database& database);
std::optional<StoredSearch> read_search(Database& database, RowId row);
void write_search(Database& database, const StoredSearch& search);

// Those of the writable file. A search that cannot be kept must stop, so each fault is thrown as a
// std::runtime_error.
class SearchStore {
 public:
  explicit SearchStore(const std::filesystem::path& path) : file_(Connection::strict(path)) {}

  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }

  // Every search, or those of one bucket of a canonical descriptor.
  std::vector<StoredSearch> list(std::string_view descriptor = "", std::string_view bucket = "");
  void put(const StoredSearch& search);

  // Those of the bucket, sound or not. Returns how many there were.
  int erase(std::string_view descriptor, std::string_view bucket);

  // Unlike a Store's, these leave out the layers.
  std::optional<TuningRecord> find_record(const TuningKey& key);
  std::vector<TuningRecord> list_records(std::string_view descriptor);

  // Replaces or removes the key's tuning record, and with it the search's tree if one is given.
  void change_record(const TuningKey& key, const std::optional<TuningRecord>& record,
                     const std::optional<std::string>& tree);

 private:
  Connection file_;
};

}  // namespace kiln::cache
