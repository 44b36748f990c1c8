#include "inspect/report.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "inspect/report_file.h"
#include "inspect/report_sections.h"
#include "inspect/report_style.h"
#include "inspect/stored_json.h"
#include "inspect/text.h"

namespace kiln::inspect {
namespace {

Html figure(std::string_view label, std::string_view value, std::string_view note) {
  return Html("<div class=card><dt>{}</dt><dd><b>{}</b>{}</dd></div>", label, value, note);
}

Html binary_figures(std::span<const cache::BinaryInfo> binaries) {
  std::int64_t stored_bytes = 0;
  double compile_ms = 0;
  for (const cache::BinaryInfo& info : binaries) {
    stored_bytes += info.stored_bytes;
    compile_ms += info.compile_ms;
  }
  return figure("Binaries", count_text(binaries.size()),
                fmt::format("{}, compiled in {}", bytes_text(stored_bytes),
                            duration_text(compile_ms / 1000)));
}

Html tuning_figures(std::span<const TuningRun> runs) {
  std::ptrdiff_t timed = 0;
  std::ptrdiff_t failed = 0;
  std::vector<double> speedups;
  std::vector<double> shares;
  for (const TuningRun& run : runs) {
    timed += std::ranges::count_if(run.candidates, [](const auto& c) { return c.us.has_value(); });
    failed += std::ranges::count_if(run.candidates, &CandidateResult::failed);
    if (const auto speedup = run.speedup()) speedups.push_back(*speedup);
    if (const auto share = run.share_of_floor()) shares.push_back(*share);
  }
  Html figures = figure("Tuned buckets", count_text(runs.size()),
                        fmt::format("{} timed, {} failed",
                                    counted(timed, "candidate", "candidates"), count_text(failed)));
  if (!speedups.empty()) {
    double mean_log = 0;
    for (const double speedup : speedups) mean_log += std::log(speedup) / std::ssize(speedups);
    figures += figure("Gain from tuning", fmt::format("{:.2f}×", std::exp(mean_log)),
                      fmt::format("geometric mean; at most {:.2f}×", std::ranges::max(speedups)));
  }
  if (!shares.empty()) {
    std::ranges::sort(shares);
    const double median = (shares[(shares.size() - 1) / 2] + shares[shares.size() / 2]) / 2;
    figures += figure("Floor over time", fmt::format("{:.0f}%", 100 * median),
                      fmt::format("median; at most {:.0f}%", 100 * shares.back()));
  }
  return figures;
}

bool is_empty(const ReportContent& content) {
  return content.binaries.empty() && content.runs.empty() && content.searches.empty();
}

Html sections(const ReportContent& content) {
  if (is_empty(content)) {
    if (!content.filter.empty()) {
      return Html("<div class='card empty'><h2>Nothing matches the filter</h2></div>");
    }
    return Html(
        "<div class='card empty'><h2>This cache is empty</h2><p><code>kiln prewarm</code> fills it "
        "for a model, with no GPU. <code>kiln tune</code> then times the candidates.</p></div>");
  }
  return Html(
      "<dl class=figures>{}{}</dl>\n<div class=overview>{}{}</div>\n"
      "<section id=tuning><h2>Tuning runs</h2>{}</section>\n{}"
      "<section id=binaries><h2>Binaries</h2>{}</section>",
      binary_figures(content.binaries), tuning_figures(content.runs), floor_plot(content.runs),
      binary_totals(content.binaries), tuning_cards(content.runs),
      content.searches.empty() ? Html()
                               : Html("<section id=searches><h2>Searches</h2>{}</section>\n",
                                      search_cards(content.searches)),
      binary_cards(content.binaries, content.key_digits));
}

}  // namespace

std::string_view family_class(std::string_view op) {
  constexpr std::array<std::string_view, 8> kColoured = {
      "attention", "mla", "append", "merge", "moe", "route", "grouped_gemm", "repack"};
  const auto* found = std::ranges::find(kColoured, op);
  return found == kColoured.end() ? "other" : *found;
}

Html descriptor_title(const Json& descriptor) {
  const Json& op = field_of(descriptor, "op");
  const std::string name = op.is_null() ? "unknown" : value_text(op);
  return Html("<b class='family {}'>{}</b> <code>{}</code>", family_class(name), name,
              field_list(brief_descriptor(descriptor)));
}

Html folded(std::span<const Html> cards, std::string_view what) {
  constexpr std::size_t kCardsInView = 12;
  Html first;
  Html rest;
  for (std::size_t i = 0; i < cards.size(); ++i) (i < kCardsInView ? first : rest) += cards[i];
  if (cards.size() <= kCardsInView) return first;
  return Html("{}<details class=more><summary>{} more of {}</summary>{}</details>\n", first,
              count_text(cards.size() - kCardsInView), what, rest);
}

std::string report_page(const ReportContent& content) {
  const Html links("<nav><a href='#tuning'>Tuning runs</a>{}<a href='#binaries'>Binaries</a></nav>",
                   content.searches.empty() ? Html() : Html("<a href='#searches'>Searches</a>"));
  const Html head(
      "<html lang=en><head><meta charset=utf-8>\n"
      "<meta http-equiv=Content-Security-Policy "
      "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
      "<meta name=viewport content='width=device-width, initial-scale=1'>\n"
      "<title>Kiln cache: {}</title>\n",
      content.cache_name);
  const Html body(
      "<header><div><h1>Kiln cache</h1><p><code>{}</code> · {}{}</p></div>{}</header>\n"
      "<main>{}</main>\n<footer>Written by <code>kiln cache report</code>, Kiln {}</footer>\n",
      content.cache_name, date_text(content.written_unix_s),
      content.filter.empty() ? Html() : Html(" · only <code>{}</code>", content.filter),
      is_empty(content) ? Html() : links, sections(content), std::string_view(KILN_VERSION));
  return fmt::format("{}{}<style>{}</style></head>\n<body>{}</body></html>\n", kReportStart,
                     head.markup(), kReportStyle, body.markup());
}

}  // namespace kiln::inspect
