#include "cache/searches.h"

#include "cache/blob.h"
#include "cache/clock.h"
#include "cache/encoding.h"

namespace kiln::cache {
namespace {

constexpr const char* kCreateTable = R"sql(
CREATE TABLE IF NOT EXISTS searches (
  descriptor       TEXT NOT NULL,
  bucket           TEXT NOT NULL,
  gpu              TEXT NOT NULL,
  sm_count         INTEGER NOT NULL,
  template_version TEXT NOT NULL,
  tree             BLOB NOT NULL,
  PRIMARY KEY (descriptor, bucket, gpu, sm_count, template_version)
)
)sql";

// The blob's checksum is seeded with this, so it covers the whole row.
std::string blob_key(const TuningKey& key) {
  Encoder encoder;
  for (const std::string& text : {key.descriptor, key.bucket, key.gpu, key.template_version}) {
    encoder.string(text);
  }
  encoder.number(key.sm_count);
  return encoder.bytes;
}

StoredSearch take_search(Query& query) {
  StoredSearch search{.key = {.descriptor = query.take_text(),
                              .bucket = query.take_text(),
                              .gpu = query.take_text(),
                              .sm_count = query.take_int(),
                              .template_version = query.take_text()}};
  reads_soundly([&] { search.tree = unpack_blob(blob_key(search.key), query.take_bytes()); });
  return search;
}

}  // namespace

bool has_searches(Database& database) {
  return database.query("SELECT 1 FROM sqlite_master WHERE name = 'searches'").next_row();
}

std::optional<StoredSearch> read_search(Database& database, RowId row) {
  Query query =
      database.query("SELECT * FROM searches WHERE rowid = ?", static_cast<std::int64_t>(row));
  if (!query.next_row()) return std::nullopt;
  StoredSearch search = take_search(query);
  if (search.tree.empty()) throw Fault(Fault::Kind::kDamagedEntry, "a search's tree is damaged");
  return search;
}

void write_search(Database& database, const StoredSearch& search) {
  if (search.tree.size() > kMaxContentBytes) {
    throw std::runtime_error("the search's tree has outgrown " + std::to_string(kMaxContentBytes) +
                             " bytes; adopt its winner, then `kiln search forget` it");
  }
  const TuningKey& key = search.key;
  database.execute(kCreateTable);
  database.change("REPLACE INTO searches VALUES (?, ?, ?, ?, ?, ?)", key.descriptor, key.bucket,
                  key.gpu, key.sm_count, key.template_version,
                  Bytes{pack_blob(blob_key(key), search.tree)});
}

std::vector<StoredSearch> SearchStore::list(std::string_view descriptor, std::string_view bucket) {
  std::vector<StoredSearch> searches;
  file_.read([&](Database& database) {
    if (!has_searches(database)) return;
    Query query = database.query(
        "SELECT * FROM searches WHERE ?1 = '' OR (descriptor = ?1 AND bucket = ?2) ORDER BY 1, 3, "
        "4, 5, 2",
        descriptor, bucket);
    while (query.next_row()) searches.push_back(take_search(query));
  });
  return searches;
}

void SearchStore::put(const StoredSearch& search) {
  file_.write([&](Database& database) { write_search(database, search); });
}

int SearchStore::erase(std::string_view descriptor, std::string_view bucket) {
  bool any = false;
  file_.read([&](Database& database) { any = has_searches(database); });
  if (!any) return 0;
  int erased = 0;
  file_.write([&](Database& database) {
    database.change("DELETE FROM searches WHERE descriptor = ? AND bucket = ?", descriptor, bucket);
    erased = static_cast<int>(database.number("SELECT changes()"));
  });
  return erased;
}

std::optional<TuningRecord> SearchStore::find_record(const TuningKey& key) {
  std::optional<TuningRecord> record;
  file_.read(
      [&](Database& database) { reads_soundly([&] { record = read_tuning(database, key); }); });
  return record;
}

std::vector<TuningRecord> SearchStore::list_records(std::string_view descriptor) {
  std::vector<TuningRecord> records;
  file_.read([&](Database& database) { records = read_tunings(database, descriptor).sound; });
  return records;
}

void SearchStore::change_record(const TuningKey& key, const std::optional<TuningRecord>& record,
                                const std::optional<std::string>& tree) {
  file_.write([&](Database& database) {
    if (record) {
      TuningRecord stamped = *record;
      stamped.created_unix_s = now_unix_s();
      write_tuning(database, stamped);
    } else {
      delete_tuning(database, key);
    }
    if (tree) write_search(database, {key, *tree});
  });
}

}  // namespace kiln::cache
