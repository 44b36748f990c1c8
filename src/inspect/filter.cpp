#include "inspect/filter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <unordered_map>

#include "driver/context.h"
#include "inspect/key_prefix.h"
#include "inspect/stored_json.h"
#include "inspect/text.h"
#include "support/error.h"

namespace kiln::inspect {
namespace {

// Judges each distinct descriptor once.
class DescriptorTest {
 public:
  explicit DescriptorTest(const Filter& filter) {
    if (!filter.op.empty()) conditions_.push_back({"op", filter.op});
    for (const std::string& text : filter.where) {
      const std::size_t equals = text.find('=');
      if (equals == 0 || equals == std::string::npos || equals + 1 == text.size()) {
        fail(KILN_INVALID_ARGUMENT, "--where is \"{}\": give FIELD=VALUE, such as head_dim=128",
             printable(text));
      }
      conditions_.push_back({text.substr(0, equals), parse_stored(text.substr(equals + 1))});
    }
  }

  bool passes(const std::string& text) {
    if (conditions_.empty()) return true;
    const auto [verdict, is_new] = verdicts_.try_emplace(text);
    if (!is_new) return verdict->second;
    const Json descriptor = parse_stored(text);
    if (!descriptor.is_object()) return false;
    for (const auto& [name, value] : descriptor.items()) fields_seen_.insert(name);
    verdict->second = std::ranges::all_of(conditions_, [&](const Condition& condition) {
      return field_of(descriptor, condition.field) == condition.value;
    });
    return verdict->second;
  }

  void require_fields_seen() const {
    for (const Condition& condition : conditions_) {
      if (fields_seen_.empty() || fields_seen_.contains(condition.field)) continue;
      fail(KILN_INVALID_ARGUMENT,
           "--where names \"{}\", which no descriptor here has: use one of {}",
           printable(condition.field), printable(fmt::to_string(fmt::join(fields_seen_, ", "))));
    }
  }

 private:
  struct Condition {
    std::string field;
    Json value;
  };

  std::vector<Condition> conditions_;
  std::unordered_map<std::string, bool> verdicts_;
  std::set<std::string> fields_seen_;
};

bool holds(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// A record whose kernels come from several compilers lists them, as "12.8/13.0".
bool names_compiler(const std::string& versions, const std::string& wanted) {
  const std::string list = "/" + versions + "/";
  return wanted.empty() || holds(list, "/" + wanted + "/") || holds(list, "/" + wanted + ".");
}

}  // namespace

void apply_filter(const Filter& filter, std::vector<cache::BinaryInfo>& binaries,
                  std::vector<cache::TuningRecord>& records) {
  if (!filter.arch.empty()) static_cast<void>(arch_target(filter.arch));
  const std::string prefix = normal_prefix(filter.key);
  DescriptorTest test(filter);
  std::erase_if(binaries, [&](const cache::BinaryInfo& info) {
    const bool kept = test.passes(info.descriptor) && info.key.starts_with(prefix) &&
                      (filter.arch.empty() || info.arch == filter.arch) &&
                      holds(info.entry, filter.kernel) &&
                      names_compiler(info.compiler_version, filter.compiler);
    return !kept;
  });
  std::erase_if(records, [&](const cache::TuningRecord& record) {
    const bool kept = test.passes(record.key.descriptor) && holds(record.key.gpu, filter.gpu) &&
                      (filter.bucket.empty() || record.key.bucket == filter.bucket) &&
                      names_compiler(record.compiler_version, filter.compiler);
    return !kept;
  });
  test.require_fields_seen();
}

bool admits(const Filter& filter, const std::string& descriptor) {
  return DescriptorTest(filter).passes(descriptor);
}

void sort_for_reading(std::vector<cache::BinaryInfo>& binaries) {
  std::ranges::sort(binaries, {}, [](const cache::BinaryInfo& info) {
    return std::tie(info.op, info.descriptor, info.arch, info.entry, info.key);
  });
}

}  // namespace kiln::inspect
