#include "output.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "inspect/text.h"
#include "render/hunks.h"

namespace kiln::cli {

void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

std::string printable_lines(std::string_view text) {
  std::string shown;
  for (const std::string_view line : lines_of(text)) {
    shown += line.ends_with('\n') ? inspect::printable(line.substr(0, line.size() - 1)) + '\n'
                                  : inspect::printable(line);
  }
  return shown;
}

std::string describe(const TrialResult& result) {
  if (result.passed()) return fmt::format("error {:.1e}", result.worst_row_error);
  std::string outcome = Json(result.outcome);
  std::ranges::transform(outcome, outcome.begin(), [](unsigned char c) { return std::toupper(c); });
  return fmt::format("{}: {}", outcome, result.detail);
}

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace kiln::cli
