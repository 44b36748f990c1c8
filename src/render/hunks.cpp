#include "render/hunks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <utility>

namespace kiln {
namespace {

using Lines = std::span<const std::string_view>;

// Beyond it, all that lies between the first and the last change is one hunk.
constexpr std::size_t kMostTableCells = std::size_t{1} << 25;

// The longest common subsequence of each suffix of `from` with each of `to`.
class KeptLines {
 public:
  KeptLines(Lines from, Lines to) : width_(to.size() + 1), table_((from.size() + 1) * width_) {
    for (std::size_t i = from.size(); i-- > 0;) {
      for (std::size_t j = to.size(); j-- > 0;) {
        table_[i * width_ + j] =
            from[i] == to[j] ? at(i + 1, j + 1) + 1 : std::max(at(i + 1, j), at(i, j + 1));
      }
    }
  }

  [[nodiscard]] int at(std::size_t i, std::size_t j) const { return table_[i * width_ + j]; }

 private:
  std::size_t width_;
  std::vector<std::uint16_t> table_;
};

std::vector<Hunk> align(Lines from, Lines to, std::size_t first_line) {
  const KeptLines kept(from, to);
  std::vector<Hunk> hunks;
  bool in_hunk = false;
  for (std::size_t i = 0, j = 0; i < from.size() || j < to.size();) {
    if (i < from.size() && j < to.size() && from[i] == to[j]) {
      ++i;
      ++j;
      in_hunk = false;
      continue;
    }
    if (!in_hunk) hunks.push_back({.line = first_line + i});
    in_hunk = true;
    if (j == to.size() || (i < from.size() && kept.at(i + 1, j) >= kept.at(i, j + 1))) {
      ++hunks.back().erased;
      ++i;
    } else {
      hunks.back().text += to[j++];
    }
  }
  return hunks;
}

}  // namespace

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1));
    text.remove_prefix(lines.back().size());
  }
  return lines;
}

std::vector<Hunk> diff_lines(std::string_view from, std::string_view to) {
  std::vector<std::string_view> old_lines = lines_of(from);
  std::vector<std::string_view> new_lines = lines_of(to);
  while (!old_lines.empty() && !new_lines.empty() && old_lines.back() == new_lines.back()) {
    old_lines.pop_back();
    new_lines.pop_back();
  }
  const std::size_t same = std::ranges::mismatch(old_lines, new_lines).in1 - old_lines.begin();
  const Lines erased = Lines(old_lines).subspan(same);
  const Lines added = Lines(new_lines).subspan(same);
  if (erased.size() * added.size() <= kMostTableCells) return align(erased, added, same);
  Hunk whole{.line = same, .erased = erased.size()};
  for (const std::string_view line : added) whole.text += line;
  return {whole};
}

std::optional<std::string> apply_hunks(std::string_view source, std::span<const Hunk> hunks) {
  const std::vector<std::string_view> lines = lines_of(source);
  std::string result;
  std::size_t next = 0;
  for (const Hunk& hunk : hunks) {
    if (hunk.line < next || hunk.line > lines.size() || hunk.erased > lines.size() - hunk.line) {
      return std::nullopt;
    }
    for (; next < hunk.line; ++next) result += lines[next];
    result += hunk.text;
    next += hunk.erased;
  }
  for (; next < lines.size(); ++next) result += lines[next];
  return result;
}

std::optional<std::string> carry_hunks(std::string_view from, std::span<const Hunk> hunks,
                                       std::string_view onto) {
  std::vector<Hunk> both = diff_lines(from, onto);
  both.insert(both.end(), hunks.begin(), hunks.end());
  std::ranges::stable_sort(both, {},
                           [](const Hunk& hunk) { return std::pair(hunk.line, hunk.erased); });
  return apply_hunks(from, both);
}

std::string patch_text(std::string_view source, std::span<const Hunk> hunks) {
  const std::vector<std::string_view> lines = lines_of(source);
  std::string patch;
  const auto add = [&](char sign, std::string_view line) {
    patch += fmt::format("{}{}{}", sign, line, line.ends_with('\n') ? "" : "\n");
  };
  // An empty range is named by the line before it.
  const auto range = [](std::size_t first, std::size_t count) {
    return fmt::format("{},{}", first + (count > 0 ? 1 : 0), count);
  };
  std::ptrdiff_t growth = 0;
  for (const Hunk& hunk : hunks) {
    const std::vector<std::string_view> added = lines_of(hunk.text);
    patch += fmt::format("@@ -{} +{} @@\n", range(hunk.line, hunk.erased),
                         range(hunk.line + growth, added.size()));
    for (const std::string_view line : Lines(lines).subspan(hunk.line, hunk.erased)) add('-', line);
    for (const std::string_view line : added) add('+', line);
    growth += std::ssize(added) - static_cast<std::ptrdiff_t>(hunk.erased);
  }
  return patch;
}

}  // namespace kiln
