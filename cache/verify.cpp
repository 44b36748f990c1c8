#include "cache/verify.h"

#include "cache/connection.h"
#include "cache/rows.h"
#include "cache/searches.h"

namespace kiln::cache {
namespace {

// Returns whether the row exists, and throws Fault if it is damaged.
using RowCheck = bool (*)(Database&, RowId);

std::vector<RowId> rows_of(Connection& connection, const std::string& table) {
  std::vector<RowId> rows;
  connection.read([&](Database& database) {
    Query query = database.query("SELECT rowid FROM " + table + " ORDER BY rowid");
    while (query.next_row()) rows.push_back(RowId{query.take_int64()});
  });
  return rows;
}

// Returns how many rows are sound. Each has a lock of its own, so that writers get their turn.
std::int64_t verify_table(Connection& connection, const std::string& table, RowCheck check,
                          OnDamage on_damage, std::vector<std::string>& damaged_entries) {
  std::int64_t sound = 0;
  for (const RowId row : rows_of(connection, table)) {
    bool damaged = false;
    connection.read([&](Database& database) {
      try {
        sound += check(database, row) ? 1 : 0;
      } catch (const Fault& fault) {
        if (fault.kind() != Fault::Kind::kDamagedEntry) throw;
        damaged_entries.emplace_back(fault.what());
        damaged = true;
      }
    });
    if (!damaged || on_damage == OnDamage::kReport) continue;
    connection.write([&](Database& database) {
      if (reads_soundly([&] { check(database, row); })) return;  // a server has replaced it
      database.change("DELETE FROM " + table + " WHERE rowid = ?", static_cast<std::int64_t>(row));
    });
  }
  return sound;
}

}  // namespace

Verdict verify(const std::filesystem::path& path, OnDamage on_damage) {
  Connection connection = Connection::strict(path);
  Verdict verdict{.file_damage = connection.find_damage()};
  if (verdict.file_damage) {
    if (on_damage == OnDamage::kReport) return verdict;
    connection.repair();
  }
  verdict.sound_binaries = verify_table(
      connection, "binaries",
      [](Database& database, RowId row) { return read_packed_binary(database, row).has_value(); },
      on_damage, verdict.damaged_entries);
  verdict.sound_tunings = verify_table(
      connection, "tunings",
      [](Database& database, RowId row) { return read_tuning(database, row).has_value(); },
      on_damage, verdict.damaged_entries);
  bool any_search = false;
  connection.read([&](Database& database) { any_search = has_searches(database); });
  if (any_search) {
    verify_table(
        connection, "searches",
        [](Database& database, RowId row) { return read_search(database, row).has_value(); },
        on_damage, verdict.damaged_entries);
  }
  return verdict;
}

}  // namespace kiln::cache
