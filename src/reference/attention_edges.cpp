// The workloads that every attention config must pass. All are small: the tuner runs them too.
#include <algorithm>
#include <cmath>

#include "attention/params.h"
#include "ops/attention/tiles.h"
#include "ops/resources.h"
#include "reference/attention_workload.h"

namespace kiln::reference {
namespace {

using attention::Descriptor;
using Workloads = std::vector<Json>;

// A longer window, chunk or page gets no workload that crosses it.
constexpr int kLongestEdge = 8192;

struct Entry {
  int count;
  int q;
  int kv;
};

Json named(const char* name, const std::vector<Entry>& entries,
           const Json& options = Json::object()) {
  Json batch = Json::array();
  for (const Entry& entry : entries) {
    batch.push_back({{"count", entry.count}, {"q", entry.q}, {"kv", entry.kv}});
  }
  return {{"name", name}, {"batch", batch}, {"options", options}};
}

// One request for each length just below, at and just above a tile's edge.
std::vector<Entry> around_tile_edges(Entry (*entry_for)(int length)) {
  std::vector<Entry> entries;
  for (const int edge : {16, 64, 128, 256}) {
    for (int length = edge - 1; length <= edge + 1; ++length) entries.push_back(entry_for(length));
  }
  return entries;
}

std::vector<Entry> speculative_steps() {
  std::vector<Entry> entries;
  for (int q = 1; q <= 20; ++q) entries.push_back({1, q, 37 * q + 90});
  return entries;
}

std::vector<Entry> ragged() {
  return {{1, 1, 700}, {1, 150, 150}, {1, 3, 77}, {1, 70, 333}, {2, 1, 5}};
}

Json with_lse(const char* name, const std::vector<Entry>& entries, const char* options = "{}") {
  Json workload = named(name, entries, Json::parse(options));
  workload["options"]["lse"] = true;
  return workload;
}

// Decodes, drafts and prompts that end near a position or cross it.
std::vector<Entry> around(int edge) {
  return {{1, 1, edge - 1}, {1, 1, edge},         {1, 1, edge + 1},       {1, 5, edge + 2},
          {1, 1, 2 * edge}, {1, 1, 2 * edge + 1}, {1, 150, 2 * edge + 70}};
}

Workloads common_workloads() {
  const Json lse = {{"lse", true}};
  const auto decode = [](int length) { return Entry{1, 1, length}; };
  const auto prefill = [](int length) { return Entry{1, length, length}; };
  const auto chunk = [](int length) { return Entry{1, length, 2 * length + 100}; };

  return {
      named("one-key", {{1, 1, 1}}, lse),
      named("one-decode", {{1, 1, 1000}}),
      named("one-prefill", {{1, 300, 300}}),
      named("no-requests", {}),
      named("only-padding", {{3, 0, 0}}, {{"padded_tokens", 4}, {"lse", true}}),
      named("no-keys", {{2, 1, 0}, {1, 140, 0}}, lse),
      named("empty-in-mid-batch", {{1, 1, 40}, {1, 0, 90}, {1, 1, 0}, {1, 0, 0}, {1, 33, 50}}, lse),
      named("more-queries-than-keys", {{1, 8, 3}, {1, 2, 5}, {1, 300, 70}}, lse),
      named("decode-tile-edges", around_tile_edges(decode), {{"max_q_len", 1}}),
      named("prefill-tile-edges", around_tile_edges(prefill), {{"kv_gaps", true}}),
      named("chunk-tile-edges", around_tile_edges(chunk), lse),
      named("speculative", speculative_steps(), {{"max_q_len", 20}, {"lse", true}}),
      named("prefill-among-decodes", {{5, 1, 900}, {1, 1100, 1500}, {9, 1, 130}}, lse),
      named("short-chunk-over-long-keys", {{1, 100, 4190}}, lse),
      named("short-chunks-among-decodes", {{1, 70, 2100}, {2, 1, 300}, {1, 66, 5000}}, lse),
      named("one-long-among-short", {{7, 1, 20}, {1, 1, 9001}, {8, 1, 45}}, lse),
      named("many-requests", {{170, 1, 35}, {3, 40, 41}, {30, 0, 7}, {130, 2, 70}}),
      named("graph-padding", {{3, 1, 260}, {1, 45, 100}, {12, 0, 0}},
            {{"padded_tokens", 150}, {"kv_gaps", true}, {"lse", true}}),
      named("fused-q-interleaved-kv", ragged(),
            {{"q_layout", "fused"}, {"kv_layout", "interleaved"}, {"int64_table", true}}),
      named("head-major", ragged(),
            {{"q_layout", "transposed"},
             {"out_layout", "transposed"},
             {"kv_layout", "hnd"},
             {"lse", true}}),
      named("strided-out-mixed-kv", ragged(),
            {{"out_layout", "strided"}, {"kv_layout", "mixed"}, {"kv_gaps", true}, {"lse", true}}),
      named("hint-too-small", ragged(), {{"max_q_len", 1}}),
      named("hint-too-large", {{6, 1, 200}}, {{"max_q_len", 4096}}),
      named("equal-prompts", {{3, 150, 200}}),
      named("equal-by-wrong-hint", {{1, 1, 700}, {1, 199, 300}}, {{"max_q_len", 100}}),
      named("custom-scale", ragged(), {{"scale", 0.3}, {"lse", true}}),
      named("growing-logits", {{1, 1, 2100}, {1, 200, 900}},
            {{"logits", "growing"}, {"lse", true}}),
      // One step's weights pass fp32's range under the maximum of the step before.
      named("soaring-logits", {{1, 1, 600}, {1, 200, 900}},
            {{"logits", "growing"}, {"scale", 1.0}, {"lse", true}}),
      named("needle", {{1, 1, 3000}, {1, 70, 1500}}, {{"logits", "needle"}, {"lse", true}}),
      named("negative-logits", ragged(), {{"logits", "negative"}, {"lse", true}}),
  };
}

void add_page_workloads(const Descriptor& descriptor, Workloads& workloads) {
  if (descriptor.page_size == 0) return;
  const std::vector<Entry> lists = {{1, 1, 768}, {1, 2, 0},  {1, 1, 0},    {1, 150, 150},
                                    {1, 0, 20},  {1, 3, 77}, {1, 70, 333}, {1, 1, 1}};
  workloads.push_back(with_lse("csr", lists, R"({"page_list": "csr"})"));
  workloads.push_back(with_lse("csr-last-page", lists, R"({"page_list": "csr_last_page"})"));
  if (descriptor.page_size <= kLongestEdge) {
    workloads.push_back(with_lse("page-edges", around(descriptor.page_size),
                                 R"({"page_list": "csr_last_page", "page_bytes": 65552})"));
  }
}

void add_local_workloads(const Descriptor& descriptor, Workloads& workloads) {
  const int reach = std::max(descriptor.window, descriptor.chunk);
  if (reach == 0 || reach > kLongestEdge) return;
  workloads.push_back(with_lse("local-edges", around(reach)));
  if (descriptor.page_size == 0) return;
  const std::vector<Entry> past = {
      {1, 1, reach + 1075}, {1, 5, reach + 522}, {1, 170, reach + 872}};
  workloads.push_back(with_lse("evicted-pages", past, R"({"evict": true})"));
  workloads.push_back(with_lse("evicted-csr", past, R"({"evict": true, "page_list": "csr"})"));
}

void add_scale_workloads(const Descriptor& descriptor, Workloads& workloads) {
  if (descriptor.kv_format == Format::kElement || descriptor.token_scales) return;
  for (const char* form : {"none", "cpu", "single", "head", "request", "broadcast", "mixed"}) {
    const std::string name = std::string("scales-") + form;
    workloads.push_back(named(name.c_str(), ragged(), {{"scales", form}, {"lse", true}}));
  }
}

void add_logit_workloads(const Descriptor& descriptor, Workloads& workloads) {
  if (descriptor.sinks) {
    workloads.push_back(with_lse("sinks-split-and-empty", {{1, 1, 0}, {1, 2, 6000}, {1, 4, 2}}));
  }
  if (descriptor.soft_cap > 0) {
    // The logits' deviation is the cap, up to the largest that models use.
    const double scale = std::min(descriptor.soft_cap, 50.0) / std::sqrt(descriptor.head_dim);
    workloads.push_back(named("cap-bites", ragged(), {{"scale", scale}, {"lse", true}}));
  }
  if (!descriptor.batch_invariant) return;
  const auto around_cut = [&](bool wgmma) {
    return around(round_up(attention::kLeastCutKeys, invariant_keys(descriptor, wgmma)));
  };
  workloads.push_back(with_lse("fixed-cuts", around_cut(false)));
  workloads.push_back(with_lse("fixed-cuts-wgmma", around_cut(true)));
}

void add_expression_workloads(const Descriptor& descriptor, Workloads& workloads) {
  // Past the 32 steps that a kernel judges at once.
  workloads.push_back(with_lse("expressions-far", {{1, 1, 9000}, {1, 4, 5200}, {1, 1300, 5300}}));
  workloads.push_back(with_lse("expressions-near-1024", around(1024)));
  if (!descriptor.expressions.score) return;
  // What an unknown function makes of extreme logits has no useful tolerance.
  std::erase_if(workloads,
                [](const Json& workload) { return workload["options"].contains("logits"); });
}

void add_tree_workloads(Workloads& workloads) {
  const std::vector<Entry> drafts = {{1, 1, 90},    {1, 7, 7},    {1, 12, 5},  {1, 31, 140},
                                     {1, 32, 2060}, {1, 33, 270}, {1, 64, 64}, {1, 65, 300},
                                     {1, 160, 400}, {1, 161, 200}};
  workloads.push_back(with_lse("trees-one-word", drafts));
  workloads.push_back(with_lse("trees-two-words", drafts, R"({"tree_words": 2})"));
  workloads.push_back(with_lse("trees-five-words", drafts, R"({"tree_words": 5})"));
  workloads.push_back(
      with_lse("trees-plain", {{6, 9, 515}}, R"({"awkward_masks": false, "max_q_len": 9})"));
}

void add_selection_workloads(Workloads& workloads) {
  workloads.push_back(with_lse("selection-plain", ragged(), R"({"awkward_masks": false})"));
  workloads.push_back(with_lse("selection-shared", ragged(), R"({"shared_selection": true})"));
  workloads.push_back(with_lse("selection-of-one", ragged(), R"({"selected_blocks": 1})"));
  workloads.push_back(with_lse("selection-of-none", ragged(), R"({"selected_blocks": 0})"));
  workloads.push_back(
      with_lse("selection-long", {{2, 1, 5000}, {1, 20, 2500}}, R"({"selected_blocks": 515})"));
}

}  // namespace

std::vector<Json> attention_edge_workloads(const Descriptor& descriptor) {
  Workloads workloads = common_workloads();
  add_page_workloads(descriptor, workloads);
  add_local_workloads(descriptor, workloads);
  add_scale_workloads(descriptor, workloads);
  add_logit_workloads(descriptor, workloads);
  if (descriptor.expressions.any()) add_expression_workloads(descriptor, workloads);
  if (descriptor.tree_mask) add_tree_workloads(workloads);
  if (descriptor.sparse_block > 0) add_selection_workloads(workloads);

  for (Json& workload : workloads) {
    Json& options = workload["options"];
    if (descriptor.tree_mask || descriptor.sparse_block > 0) options.emplace("awkward_masks", true);
    if (descriptor.sparse_block > 0) {
      options.emplace("selected_blocks", std::clamp(300 / descriptor.sparse_block, 3, 70));
    }
  }
  return workloads;
}

}  // namespace kiln::reference
