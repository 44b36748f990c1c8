#include "cache/recovery.h"

#include <algorithm>
#include <initializer_list>
#include <set>

#include "cache/clock.h"
#include "cache/rows.h"
#include "cache/schema.h"
#include "cache/searches.h"

namespace kiln::cache {
namespace {

// A scan ends at the first damaged page, so several go by different ways.
std::set<RowId> reachable_rows(Database& database, std::initializer_list<const char*> scans) {
  std::set<RowId> rows;
  for (const char* scan : scans) {
    for (const char* direction : {" ASC", " DESC"}) {
      reads_soundly([&] {
        Query query = database.query(std::string(scan) + direction);
        while (query.next_row()) rows.insert(RowId{query.take_int64()});
      });
    }
  }
  return rows;
}

}  // namespace

std::optional<std::string> structural_damage(Database& database) {
  try {
    if (!open_schema(database)) return std::nullopt;
    if (!has_whole_schema(database)) return "its tables are not declared as a cache's";
    Query query = database.query("PRAGMA integrity_check(1)");
    query.next_row();
    std::string verdict = query.take_text();
    if (verdict == "ok") return std::nullopt;
    std::ranges::replace(verdict, '\n', ' ');
    return verdict;
  } catch (const Fault& fault) {
    if (fault.kind() != Fault::Kind::kDamagedFile) throw;
    require_known(database.raw_marks());
    return fault.what();
  }
}

Database salvage(Database& damaged) {
  // Without it, SQLite reads nothing from a file that is shorter than its header says.
  reads_soundly([&] { damaged.execute("PRAGMA writable_schema = ON"); });
  try {
    Database salvaged = Database::temporary();
    salvaged.execute("BEGIN");
    migrate(salvaged);
    copy_sound_entries(damaged, salvaged);
    salvaged.execute("COMMIT");
    return salvaged;
  } catch (const Fault& fault) {
    if (fault.kind() != Fault::Kind::kInputOutput) throw;
    throw Fault(Fault::Kind::kNoRoomToRebuild, fault.what());
  }
}

void copy_sound_entries(Database& from, Database& to) {
  for (const RowId row :
       reachable_rows(from, {"SELECT rowid FROM binaries ORDER BY rowid",
                             "SELECT rowid FROM binaries ORDER BY key",
                             "SELECT rowid FROM binaries ORDER BY used_unix_us"})) {
    std::optional<PackedBinary> binary;
    reads_soundly([&] { binary = read_packed_binary(from, row); });
    if (binary) write_binary(to, *binary, binary->info.used_unix_s * kMicrosecondsPerSecond);
  }
  for (const RowId row : reachable_rows(from, {"SELECT rowid FROM tunings ORDER BY rowid",
                                               "SELECT rowid FROM tunings ORDER BY descriptor"})) {
    std::optional<TuningRecord> record;
    reads_soundly([&] { record = read_tuning(from, row); });
    if (record) write_tuning(to, *record);
  }
  for (const RowId row : reachable_rows(from, {"SELECT rowid FROM searches ORDER BY rowid"})) {
    std::optional<StoredSearch> search;
    reads_soundly([&] { search = read_search(from, row); });
    if (search) write_search(to, *search);
  }
}

}  // namespace kiln::cache
