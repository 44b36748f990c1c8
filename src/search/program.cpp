#include "search/program.h"

#include <algorithm>
#include <optional>
#include <set>

#include "ops/edits.h"
#include "render/hunks.h"
#include "render/render.h"
#include "support/error.h"

namespace kiln::search {
namespace {

void replace_once(std::string& text, const Replacement& replacement) {
  const std::size_t at = text.find(replacement.find);
  if (at == std::string::npos) {
    fail(KILN_INVALID_ARGUMENT, "kernel {} lacks the text to find; copy it exactly: {:.200}",
         replacement.kernel, replacement.find);
  }
  if (text.find(replacement.find, at + 1) != std::string::npos) {
    fail(KILN_INVALID_ARGUMENT, "kernel {} has the text to find more than once; add to it: {:.200}",
         replacement.kernel, replacement.find);
  }
  text.replace(at, replacement.find.size(), replacement.replace);
}

// An #include would read this machine's files, which compiler errors then quote to the model.
void refuse_directives(std::span<const Hunk> hunks) {
  for (const Hunk& hunk : hunks) {
    for (std::string_view line : lines_of(hunk.text)) {
      line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
      if (line.starts_with("#pragma unroll")) line.remove_prefix(1);
      const auto holds = [&](std::string_view part) { return line.find(part) != line.npos; };
      // "%:" spells '#', also across a line's continuation.
      if (holds("#") || holds("%:") || holds("%\\")) {
        fail(KILN_INVALID_ARGUMENT, "an edited line may hold no '#' but that of #pragma unroll");
      }
    }
  }
}

// The kernel of `to` that has the same place among those of its entry.
const KernelSpec* counterpart(std::span<const KernelSpec> from, std::size_t index,
                              std::span<const KernelSpec> to) {
  auto elders = std::ranges::count(from.first(index), from[index].entry, &KernelSpec::entry);
  for (const KernelSpec& spec : to) {
    if (spec.entry == from[index].entry && elders-- == 0) return &spec;
  }
  return nullptr;
}

}  // namespace

Program::Program(const Operation& operation, const Config& config, const Target& target,
                 std::span<const std::string> idle_kernels)
    : operation_(operation),
      target_(target),
      tiles_(without_edits(config)),
      bases_(operation.kernels(tiles_, target)) {
  const std::vector<KernelSpec> specs = operation.kernels(config, target);
  std::set<std::string> seen;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    std::string text = render(specs[i]);
    const bool is_idle = std::ranges::find(idle_kernels, specs[i].entry) != idle_kernels.end();
    if ((is_idle && specs[i] == bases_[i]) || !seen.insert(text).second) continue;
    shown_.push_back({specs[i].entry, std::move(text)});
    base_of_shown_.push_back(i);
  }
}

Config Program::changed(const Json& tiles, std::span<const Replacement> replacements) const {
  std::vector<Source> sources = shown_;
  for (const Replacement& replacement : replacements) {
    if (replacement.kernel >= sources.size()) {
      fail(KILN_INVALID_ARGUMENT, "there is no kernel {}; the last is {}", replacement.kernel,
           sources.size() - 1);
    }
    replace_once(sources[replacement.kernel].text, replacement);
  }

  Config config = tiles_;
  for (const auto& [field, value] : tiles.items()) {
    if (!config.contains(field))
      fail(KILN_INVALID_ARGUMENT, "there is no tile field \"{:.80}\"", field);
    config[field] = value;
  }
  const std::vector<KernelSpec> bases = operation_.kernels(config, target_);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const std::string old_base = render(bases_[base_of_shown_[i]]);
    const std::vector<Hunk> hunks = diff_lines(old_base, sources[i].text);
    if (hunks.empty()) continue;
    refuse_directives(diff_lines(shown_[i].text, sources[i].text));
    const KernelSpec* base = counterpart(bases_, base_of_shown_[i], bases);
    const std::optional<std::string> source =
        base != nullptr ? carry_hunks(old_base, hunks, render(*base)) : std::nullopt;
    if (!source) {
      fail(
          KILN_INVALID_ARGUMENT,
          "the tile fields change the same lines of kernel {} as the edits do; keep one of the two",
          i);
    }
    config = with_source(std::move(config), *base, *source);
  }
  static_cast<void>(operation_.kernels(config, target_));
  return config;
}

}  // namespace kiln::search
