// Formats that several commands share.
#pragma once

#include <string>

#include "ops/config_text.h"
#include "tuner/trial.h"

namespace kiln::cli {

void print_json(const Json& json);

// "error 2.1e-03" for a trial that passed, else what happened, as "WRONG: ...".
std::string describe(const TrialResult& result);

std::string first_line(const std::string& text);

// As inspect::printable, but it keeps line ends.
std::string printable_lines(std::string_view text);

}  // namespace kiln::cli
