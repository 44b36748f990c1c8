#include "inspect/stored_json.h"

#include "ops/config_text.h"
#include "support/error.h"
#include "support/parse_json.h"

namespace kiln::inspect {
namespace {

bool canonicalises_to(const Json& descriptor, const Json& canonical) {
  try {
    return make_operation(descriptor)->descriptor() == canonical;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Json parse_stored(std::string_view text) {
  try {
    return parse_json(text, "a cache entry");
  } catch (const Error&) {
    return text;
  }
}

const Json& field_of(const Json& object, std::string_view name) {
  static const Json absent;
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
}

std::string value_text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string field_list(const Json& object) {
  if (!object.is_object()) return value_text(object);
  std::string list;
  for (const auto& [name, value] : object.items()) {
    if (name != "op") list += (list.empty() ? "" : " ") + field_text(name, value);
  }
  return list;
}

std::vector<std::string> differing_fields(const Json& a, const Json& b) {
  std::vector<std::string> names;
  if (a.is_object()) {
    for (const auto& [name, value] : a.items()) {
      if (value != field_of(b, name)) names.push_back(name);
    }
  }
  if (b.is_object()) {
    for (const auto& [name, value] : b.items()) {
      if (!a.contains(name)) names.push_back(name);
    }
  }
  return names;
}

Json brief_descriptor(const Json& descriptor) {
  if (!canonicalises_to(descriptor, descriptor)) return descriptor;
  // Defaults depend on other fields, so only the family can tell which may go.
  Json brief = descriptor;
  for (const auto& [name, value] : descriptor.items()) {
    if (name == "op") continue;
    brief.erase(name);
    if (!canonicalises_to(brief, descriptor)) brief[name] = value;
  }
  return brief;
}

}  // namespace kiln::inspect
