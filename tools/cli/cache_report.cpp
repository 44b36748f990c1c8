#include <fmt/ranges.h>

#include <ctime>

#include "cache/searches.h"
#include "cache_inspection.h"
#include "inspect/key_prefix.h"
#include "inspect/report.h"
#include "inspect/report_file.h"
#include "inspect/text.h"
#include "output.h"
#include "support/error.h"
#include "support/log.h"

namespace kiln::cli {
namespace {

std::string filter_text(const inspect::Filter& filter) {
  std::vector<std::string> conditions = filter.where;
  if (!filter.op.empty()) conditions.insert(conditions.begin(), "op=" + filter.op);
  if (!filter.compiler.empty()) conditions.push_back("NVRTC " + filter.compiler);
  return fmt::to_string(fmt::join(conditions, ", "));
}

inspect::ReportContent read_content(const cache::Store& store, const inspect::Filter& filter) {
  // A page is passed around, so it names the file without its folder.
  inspect::ReportContent content{.cache_name = store.path().filename().string(),
                                 .filter = filter_text(filter),
                                 .written_unix_s = std::time(nullptr),
                                 .binaries = store.list_binaries()};
  content.key_digits = inspect::unique_digits(content.binaries);
  std::vector<cache::TuningRecord> records = store.list_tunings();
  inspect::apply_filter(filter, content.binaries, records);
  inspect::sort_for_reading(content.binaries);
  content.runs = inspect::decode_runs(std::move(records));
  for (const cache::StoredSearch& stored : cache::SearchStore(store.path()).list()) {
    if (!inspect::admits(filter, stored.key.descriptor)) continue;
    try {
      content.searches.push_back(search::parse_tree(stored.key, stored.tree));
    } catch (const Error& error) {
      log_warning("{}", error.what());
    }
  }
  return content;
}

}  // namespace

Exit cache_report_command(const Options& options, const inspect::Filter& filter) {
  const bool to_stdout = options.input == "-";
  if (to_stdout && options.json) {
    fail(KILN_INVALID_ARGUMENT, "FILE is -, so the page takes stdout: leave out --json");
  }
  const cache::Store store = open_inspected_store(options);
  if (!to_stdout) inspect::check_report_path(options.input, store.path());
  const inspect::ReportContent content = read_content(store, filter);
  const std::string page = inspect::report_page(content);
  if (to_stdout) {
    fmt::print("{}", page);
    return Exit::kDone;
  }

  inspect::write_report(options.input, page);
  if (options.json) {
    print_json({{"file", options.input},
                {"binaries", content.binaries.size()},
                {"tunings", content.runs.size()},
                {"searches", content.searches.size()},
                {"bytes", page.size()}});
  } else {
    fmt::print("Wrote {}: {} and {}\n", options.input,
               inspect::counted(content.binaries.size(), "binary", "binaries"),
               inspect::counted(content.runs.size(), "tuning record", "tuning records"));
  }
  return Exit::kDone;
}

}  // namespace kiln::cli
