// A family's schedule space: every config that changes of one tile field at a time reach from its
// candidates. Families declare nothing for it. Their kernels() say which values are legal.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ops/operation.h"

namespace kiln::search {

// The values worth trying for a field while the others stay as in the config.
using FieldValues = std::function<std::vector<int>(const Config&, const std::string& field)>;

// The legal ones. A field that changes only `idle_kernels`, or that the config's schedule ignores,
// has none. It refers to the operation.
FieldValues legal_values(const Operation& operation, const Target& target,
                         std::vector<std::string> idle_kernels);

class ScheduleSpace {
 public:
  // `seeds` are the bucket's candidates, best guess first.
  ScheduleSpace(std::vector<Config> seeds, FieldValues values)
      : seeds_(std::move(seeds)), values_(std::move(values)) {}

  [[nodiscard]] const std::vector<Config>& seeds() const { return seeds_; }

  const std::vector<int>& values(const Config& config, const std::string& field);

  // Up to `most` configs that `wanted` accepts: `centres` and the seeds, then those one change
  // away, and so on.
  std::vector<Config> around(std::span<const Config> centres, std::size_t most,
                             const std::function<bool(const Config&)>& wanted);

 private:
  std::vector<Config> seeds_;
  FieldValues values_;
  std::map<std::string, std::vector<int>> lines_;  // by the config, with null for the field
};

// Throws KILN_INVALID_ARGUMENT unless the best guess has each of the fields.
void check_varied(const Config& guess, const std::vector<std::string>& varied);

// That of a bucket, or the part of it in which only `varied` fields differ from the best guess, if
// any are named. It refers to the operation.
ScheduleSpace schedule_space(const Operation& operation, std::size_t bucket, const Target& target,
                             const std::vector<std::string>& idle_kernels,
                             const std::vector<std::string>& varied);

}  // namespace kiln::search
