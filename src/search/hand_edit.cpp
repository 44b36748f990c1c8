#include "search/hand_edit.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <string>

#include "ops/edits.h"
#include "render/hunks.h"
#include "render/render.h"
#include "support/error.h"

namespace kiln::search {
namespace {

constexpr std::string_view kHeading = "// ==== ";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// As they were rendered, whatever an editor has done to line ends.
std::vector<std::string> sources_in(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::vector<std::string> sources(1);
  for (const std::string_view line : lines_of(text)) {
    if (line.starts_with(kHeading)) {
      sources.emplace_back();
    } else {
      sources.back().append(line.substr(0, line.find_last_not_of("\r\n") + 1)) += '\n';
    }
  }
  for (std::string& source : sources) {
    source.erase(source.find_last_not_of(" \t\n") + 1);
    source += '\n';
  }
  std::erase(sources, "\n");
  return sources;
}

std::size_t changed_lines(std::string_view from, std::string_view to) {
  std::size_t lines = 0;
  for (const Hunk& hunk : diff_lines(from, to)) lines += hunk.erased + lines_of(hunk.text).size();
  return lines;
}

// `bases` are by their source.
const KernelSpec& most_like(const std::map<std::string, KernelSpec>& bases,
                            const std::string& source) {
  std::multimap<std::size_t, const KernelSpec*> by_distance;
  std::set<std::string> entries;
  for (const auto& [base, spec] : bases) {
    entries.insert(spec.entry);
    if (source.find(spec.entry) == std::string::npos) continue;
    by_distance.emplace(changed_lines(base, source), &spec);
  }
  if (!by_distance.empty()) return *by_distance.begin()->second;
  fail(KILN_INVALID_ARGUMENT,
       "FILE holds a source that defines none of the kernels {}; edit what `kiln render` prints",
       fmt::join(entries, ", "));
}

}  // namespace

std::vector<Config> with_hand_edits(const Operation& operation, std::span<const Config> configs,
                                    const Target& target, std::string_view text) {
  require_editable(operation);
  std::map<std::string, KernelSpec> bases;
  std::set<std::string> unchanged;
  for (const Config& config : configs) {
    for (const KernelSpec& spec : operation.kernels(config, target)) {
      unchanged.insert(sources_in(render(spec)).at(0));
    }
    for (const KernelSpec& spec : operation.kernels(without_edits(config), target)) {
      unchanged.insert(sources_in(bases.emplace(render(spec), spec).first->first).at(0));
    }
  }

  std::vector<Config> edited(configs.begin(), configs.end());
  for (const std::string& source : sources_in(text)) {
    if (unchanged.contains(source)) continue;
    const KernelSpec& base = most_like(bases, source);
    for (Config& config : edited) {
      const std::vector<KernelSpec> own = operation.kernels(without_edits(config), target);
      const auto is_base = [&](const KernelSpec& spec) { return render(spec) == render(base); };
      if (std::ranges::any_of(own, is_base)) config = with_source(config, base, source);
    }
  }
  if (std::ranges::equal(edited, configs)) {
    fail(KILN_INVALID_ARGUMENT, "FILE changes no kernel; edit what `kiln render` prints");
  }
  for (const Config& config : edited) static_cast<void>(operation.kernels(config, target));
  return edited;
}

}  // namespace kiln::search
