#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "cache/entries.h"
#include "inspect/tuning_run.h"
#include "search/tree.h"

namespace kiln::inspect {

struct ReportContent {
  std::string cache_name;
  std::string filter;  // what was left in, if not all
  std::int64_t written_unix_s = 0;
  std::vector<cache::BinaryInfo> binaries;  // as sort_for_reading() leaves them
  std::size_t key_digits = 12;
  std::vector<TuningRun> runs;  // as decode_runs() gives them
  std::vector<search::Tree> searches;
};

// One HTML page that has no script and loads nothing.
std::string report_page(const ReportContent& content);

}  // namespace kiln::inspect
