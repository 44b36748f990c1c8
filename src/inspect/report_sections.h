// The parts of the report's page, and what they share.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "cache/entries.h"
#include "inspect/html.h"
#include "inspect/tuning_run.h"
#include "search/tree.h"

namespace kiln::inspect {

// Each run's winner against its floor.
Html floor_plot(std::span<const TuningRun> runs);

// A card for each descriptor and GPU, with a row for each bucket.
Html tuning_cards(std::span<const TuningRun> runs);

// A card for each search, with its best time against evaluations and its tree of plans.
Html search_cards(std::span<const search::Tree> trees);

// The stored bytes of each family of operations, and the architectures and compilers.
Html binary_totals(std::span<const cache::BinaryInfo> binaries);

// A table for each descriptor.
Html binary_cards(std::span<const cache::BinaryInfo> binaries, std::size_t key_digits);

// The CSS class that gives a family its colour.
std::string_view family_class(std::string_view op);

// The family, and the fields that differ from their defaults.
Html descriptor_title(const Json& descriptor);

// The first cards, with the rest behind one line that counts them as `what`.
Html folded(std::span<const Html> cards, std::string_view what);

}  // namespace kiln::inspect
