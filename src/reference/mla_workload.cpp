#include "reference/mla_workload.h"

#include <cmath>

#include "descriptor/fields.h"
#include "support/error.h"

namespace kiln::reference {
namespace {

constexpr Fields::Range kLengths{.min = 0, .max = 1 << 27};

struct Entry {
  int count;
  int q;
  int kv;
};

Json named(const char* name, const std::vector<Entry>& entries,
           const char* options = R"({"lse": true})") {
  Json batch = Json::array();
  for (const Entry& entry : entries) {
    batch.push_back({{"count", entry.count}, {"q", entry.q}, {"kv", entry.kv}});
  }
  return {{"name", name}, {"batch", batch}, {"options", Json::parse(options)}};
}

// Just below, at and just above each length at which tiles or invariant pieces end.
std::vector<Entry> around_edges(int q) {
  std::vector<Entry> entries;
  for (const int edge : {32, 64, 192, 512, 2048}) {
    for (int kv = edge - 1; kv <= edge + 1; ++kv) entries.push_back({1, q, kv});
  }
  return entries;
}

std::vector<Entry> speculative_steps() {
  std::vector<Entry> entries;
  for (int q = 1; q <= 9; ++q) entries.push_back({1, q, 97 * q + 30});
  return entries;
}

}  // namespace

Limits MlaWorkload::limits() const {
  return AttentionWorkload{.requests = requests, .padded_tokens = padded_tokens}.limits();
}

MlaWorkload parse_mla_workload(const Json& workload) {
  const auto batch = workload.find("batch");
  if (batch == workload.end() || !batch->is_array()) {
    fail(KILN_INVALID_ARGUMENT,
         R"(an mla workload needs a "batch", as in [{{"count": 8, "q": 1, "kv": 1024}}])");
  }
  const Json options = workload.value("options", Json::object());
  const Fields fields(options, "mla workload's options",
                      {"q_layout", "out_layout", "kv_layout", "logits", "scales", "lse",
                       "int64_table", "awkward_indices", "far", "padded_tokens", "spare_kv",
                       "scale", "narrow_rope", "q_norm_eps"});
  return {.requests = parse_attention_workload({{"batch", *batch}}).requests,
          .q_layout = fields.choice("q_layout", {"separate", "fused", "transposed"}),
          .out_layout = fields.choice("out_layout", {"compact", "strided", "transposed"}),
          .kv_layout = fields.choice("kv_layout", {"fused", "separate"}),
          .logits = fields.choice("logits", {"normal", "growing", "negative"}),
          .scales = fields.choice("scales", {"device", "cpu", "none"}),
          .lse = fields.boolean("lse", false),
          .int64_table = fields.boolean("int64_table", false),
          .awkward_indices = fields.boolean("awkward_indices", false),
          .far = fields.boolean("far", false),
          .padded_tokens = fields.integer("padded_tokens", kLengths, 0),
          .spare_kv = fields.integer("spare_kv", kLengths, 0),
          .scale = static_cast<float>(fields.number("scale", 1 / std::sqrt(192.0))),
          .narrow_rope = fields.boolean("narrow_rope", false),
          .q_norm_eps = static_cast<float>(fields.number("q_norm_eps", 1e-6))};
}

std::vector<Json> mla_edge_workloads(const mla::Descriptor& descriptor) {
  const std::vector<Entry> ragged = {{1, 1, 700}, {1, 21, 21}, {1, 3, 77}, {1, 10, 333}, {2, 1, 5}};
  std::vector<Json> workloads = {
      named("one-key", {{1, 1, 1}}),
      named("one-decode", {{1, 1, 1000}}, "{}"),
      named("one-long-decode", {{1, 1, 9500}}),
      named("one-prefill", {{1, 150, 150}}, "{}"),
      named("one-chunk", {{1, 70, 2090}}),
      named("no-requests", {}, "{}"),
      named("only-padding", {{3, 0, 0}}, R"({"padded_tokens": 4, "lse": true})"),
      named("no-keys", {{2, 1, 0}, {1, 9, 0}}),
      named("empty-in-mid-batch", {{1, 1, 40}, {1, 0, 90}, {1, 1, 0}, {1, 0, 0}, {1, 7, 50}}),
      named("more-queries-than-keys", {{1, 8, 3}, {1, 2, 5}, {1, 80, 70}}),
      named("decode-tile-edges", around_edges(1)),
      named("speculative-tile-edges", around_edges(2)),
      named("speculative", speculative_steps()),
      named("even-decodes", {{130, 1, 256}}, "{}"),
      named("one-long-among-short", {{7, 1, 20}, {1, 1, 9001}, {8, 1, 45}}),
      named("many-requests", {{270, 1, 35}, {2, 12, 41}, {30, 0, 7}, {130, 2, 70}}, "{}"),
      named("graph-padding", {{3, 1, 260}, {1, 5, 100}, {12, 0, 0}},
            R"({"padded_tokens": 24, "lse": true})"),
      named("fused-q-separate-kv", ragged,
            R"({"q_layout": "fused", "kv_layout": "separate", "int64_table": true,
                "scales": "cpu"})"),
      named("head-major", ragged,
            R"({"q_layout": "transposed", "out_layout": "transposed", "lse": true})"),
      named("strided-out-custom-scale", ragged,
            R"({"out_layout": "strided", "scale": 0.03, "scales": "none", "lse": true})"),
      named("growing-logits", {{1, 1, 2100}, {300, 1, 200}, {1, 9, 900}},
            R"({"logits": "growing", "lse": true})"),
      named("negative-logits", ragged, R"({"logits": "negative", "lse": true})"),
  };
  if (descriptor.sparse()) {
    workloads.push_back(named("awkward-indices", {{1, 11, 3000}, {1, 20, 20}, {3, 1, 130}},
                              R"({"awkward_indices": true, "lse": true})"));
  }
  if (descriptor.rotates() || descriptor.q_norm) {
    workloads.push_back(named("narrow-rope-large-eps", ragged,
                              R"({"narrow_rope": true, "q_norm_eps": 0.5, "lse": true})"));
    // A block takes more than the 32 tokens whose positions it looks up at once.
    workloads.push_back(named("many-tokens", {{1, 1, 900}, {1100, 4, 6}}, "{}"));
  }
  return workloads;
}

}  // namespace kiln::reference
