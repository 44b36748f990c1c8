#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "render/kernel_spec.h"

namespace kiln {

// The path of a generated file that takes the place of the whole source, as an edited one does.
inline constexpr std::string_view kWholeSource = "*";

// One self-contained CUDA source: the spec's prelude, then its template with each quoted include
// spliced in once.
std::string render(const KernelSpec& spec);

// Gives the text of a path under templates/, or nothing.
using TemplateLookup = std::function<std::optional<std::string_view>(std::string_view path)>;

// As above, from other templates than the embedded ones.
std::string render(const KernelSpec& spec, const TemplateLookup& lookup);

}  // namespace kiln
