// Beside its tile fields, a config may hold changes to its kernels' source:
//
//   "edits": {HASH: {"kernel": ENTRY, "hunks": [[LINE, ERASED, TEXT], ...]}, ...}
//
// HASH is that of the source that the tile fields render, so an edit meets no other source than the
// one it was made for. Tuning records hold this form, which makes it part of the released formats.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ops/operation.h"

namespace kiln {

inline constexpr const char* kEditsField = "edits";

[[nodiscard]] inline bool is_edited(const Config& config) { return config.contains(kEditsField); }

Config without_edits(Config config);

// Throws KILN_UNSUPPORTED if the operation promises what no check of an edit could show.
void require_editable(const Operation& operation);

// `config`, with `source` for the kernel that its tile fields render as `base`. Throws
// KILN_INVALID_ARGUMENT for text that a record cannot hold.
Config with_source(Config config, const KernelSpec& base, std::string_view source);

// The edits as unified diffs. Throws KILN_INVALID_ARGUMENT if the config is not legal.
std::string patch_of(const Operation& operation, const Config& config, const Target& target);

// The same operation, whose kernels() applies a config's edits.
std::unique_ptr<Operation> make_editable(std::unique_ptr<Operation> family);

}  // namespace kiln
