// A change to a source, as whole lines.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

struct Hunk {
  std::size_t line = 0;    // of the original, from 0
  std::size_t erased = 0;  // lines
  std::string text;        // what takes their place

  bool operator==(const Hunk&) const = default;
};

// Each keeps its line end.
std::vector<std::string_view> lines_of(std::string_view text);

// In order, keeping as many lines as can be kept.
std::vector<Hunk> diff_lines(std::string_view from, std::string_view to);

// Nothing if the hunks overlap, are out of order or pass the end.
std::optional<std::string> apply_hunks(std::string_view source, std::span<const Hunk> hunks);

// What hunks of `from` make of `onto`, a changed `from`. Nothing if both change the same line.
std::optional<std::string> carry_hunks(std::string_view from, std::span<const Hunk> hunks,
                                       std::string_view onto);

// As a unified diff without context. The hunks must apply.
std::string patch_text(std::string_view source, std::span<const Hunk> hunks);

}  // namespace kiln
