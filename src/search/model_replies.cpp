#include "search/model_replies.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "support/error.h"
#include "support/parse_json.h"

namespace kiln::search {
namespace {

constexpr std::size_t kMostPlanBytes = 1000;
constexpr std::size_t kMostStartsOffered = 40;
constexpr int kMostDifficulty = 5;

// Strict servers want every field required, and no others allowed.
Json object_of(const Json& fields) {
  Json names = Json::array();
  for (const auto& field : fields.items()) names.push_back(field.key());
  return {{"type", "object"},
          {"properties", fields},
          {"required", names},
          {"additionalProperties", false}};
}

Json list_of(const Json& item) { return {{"type", "array"}, {"items", item}}; }
Json typed(const char* type) { return {{"type", type}}; }
Json one_of(const char* type, const Json& values) { return {{"type", type}, {"enum", values}}; }

// A server without schemas leaves the model free to put reasoning and fences around its object.
Json object_in(std::string_view reply) {
  if (const std::size_t end = reply.rfind("</think>"); end != reply.npos) reply.remove_prefix(end);
  const std::size_t first = reply.find('{');
  const std::size_t last = reply.rfind('}');
  if (first == reply.npos || last == reply.npos || last < first) {
    fail(KILN_INVALID_ARGUMENT, "the reply holds no whole JSON object");
  }
  return parse_json(reply.substr(first, last + 1 - first), "the reply");
}

template <typename Read>
auto read_reply(std::string_view reply, const Read& read) {
  try {
    return read(object_in(reply));
  } catch (const Json::exception& error) {
    fail(KILN_INVALID_ARGUMENT, "the reply is not of the form asked for: {}", error.what());
  }
}

std::size_t index_in(const Json& value) {
  if (value.is_number_unsigned()) return value;
  fail(KILN_INVALID_ARGUMENT, "{:.40} is not the number of a plan, an attempt or a kernel",
       value.dump());
}

double priority_in(const Json& entry) {
  return std::clamp(entry.at("priority").get<double>(), 0.0, 1.0);
}

Plan plan_in(const Tree& tree, std::string_view proposer, const Json& entry) {
  const std::size_t start = index_in(entry.at("start"));
  if (start >= tree.attempts.size() || !tree.attempts[start].passed()) {
    fail(KILN_INVALID_ARGUMENT, "\"start\" is {}, which is no attempt that has a time", start);
  }
  const double difficulty = std::clamp<double>(entry.at("difficulty"), 1, kMostDifficulty);
  return {.start = start,
          .proposer = std::string(proposer),
          .text = entry.at("text").get<std::string>().substr(0, kMostPlanBytes),
          .priority = priority_in(entry),
          .difficulty = static_cast<int>(difficulty)};
}

}  // namespace

Json plans_schema(const Tree& tree) {
  std::vector<std::size_t> starts = tree.ranking();
  starts.resize(std::min(starts.size(), kMostStartsOffered));
  Json insert =
      list_of(object_of({{"start", one_of("integer", starts)},
                         {"text", typed("string")},
                         {"priority", typed("number")},
                         {"difficulty", one_of("integer", {1, 2, 3, 4, kMostDifficulty})}}));
  insert["minItems"] = 1;
  insert["maxItems"] = kMostPlansInserted;
  return object_of(
      {{"insert", insert},
       {"rescore", list_of(object_of({{"plan", typed("integer")}, {"priority", typed("number")}}))},
       {"prune", list_of(typed("integer"))}});
}

void apply_plans_reply(Tree& tree, std::string_view proposer, std::string_view reply) {
  tree.plans = read_reply(reply, [&](const Json& object) {
    std::vector<Plan> plans = tree.plans;
    const std::vector<std::size_t> open = tree.open_plans(proposer);
    const auto is_open = [&](const Json& plan) {
      return std::ranges::find(open, index_in(plan)) != open.end();
    };
    for (const Json& entry : object.value("rescore", Json::array())) {
      if (is_open(entry.at("plan"))) plans[index_in(entry["plan"])].priority = priority_in(entry);
    }
    for (const Json& plan : object.value("prune", Json::array())) {
      if (is_open(plan)) plans[index_in(plan)].state = PlanState::kPruned;
    }
    for (const Json& entry : object.value("insert", Json::array())) {
      if (plans.size() == tree.plans.size() + kMostPlansInserted) break;
      plans.push_back(plan_in(tree, proposer, entry));
    }
    return plans;
  });
}

Json attempt_schema(const Program& program) {
  std::vector<std::size_t> kernels(program.kernels().size());
  std::iota(kernels.begin(), kernels.end(), 0);
  Json fields = Json::array();
  for (const auto& field : program.tiles().items()) fields.push_back(field.key());
  const Json field = fields.empty() ? typed("string") : one_of("string", fields);
  return object_of({{"tiles", list_of(object_of({{"field", field}, {"value", typed("integer")}}))},
                    {"edits", list_of(object_of({{"kernel", one_of("integer", kernels)},
                                                 {"find", typed("string")},
                                                 {"replace", typed("string")}}))}});
}

Config config_of_reply(const Program& program, std::string_view reply) {
  return read_reply(reply, [&](const Json& object) {
    Json tiles = Json::object();
    for (const Json& entry : object.value("tiles", Json::array())) {
      tiles[entry.at("field").get<std::string>()] = entry.at("value");
    }
    std::vector<Replacement> replacements;
    for (const Json& entry : object.value("edits", Json::array())) {
      replacements.push_back({index_in(entry.at("kernel")), entry.at("find"), entry.at("replace")});
    }
    return program.changed(tiles, replacements);
  });
}

}  // namespace kiln::search
