#include "ops/edits.h"

#include <xxhash.h>

#include <charconv>
#include <set>
#include <utility>

#include "render/hunks.h"
#include "render/render.h"
#include "support/error.h"

namespace kiln {
namespace {

// A record holds a winner's config twice, and a bundle's texts may have 1 MiB.
constexpr std::size_t kMostEditBytes = std::size_t{256} << 10;

std::string hash_of(std::string_view source) {
  return fmt::format("{:016x}", XXH3_64bits(source.data(), source.size()));
}

std::vector<Hunk> hunks_of(const Json& edit) {
  std::vector<Hunk> hunks;
  try {
    for (const Json& hunk : edit.at("hunks")) hunks.push_back({hunk.at(0), hunk.at(1), hunk.at(2)});
  } catch (const Json::exception&) {
    fail(KILN_INVALID_ARGUMENT,
         "config field \"edits\" is malformed; give the edited source to `kiln search try`");
  }
  return hunks;
}

// A launch takes its block size and shared memory from the spec, so they follow the source.
int launch_constant(std::string_view source, std::string_view name) {
  const std::string declaration = fmt::format("constexpr int {} = ", name);
  const std::size_t at = source.find(declaration);
  int value = -1;
  if (at != std::string_view::npos) {
    const char* end = source.data() + source.size();
    const char* rest = std::from_chars(source.data() + at + declaration.size(), end, value).ptr;
    if (rest != end && *rest == ';' && value >= 0) return value;
  }
  fail(KILN_INVALID_ARGUMENT, "the edited source must keep the line \"{}N;\", with a number for N",
       declaration);
}

void apply_edits(const Json& edits, std::vector<KernelSpec>& specs) {
  std::set<std::string> applied;
  for (KernelSpec& spec : specs) {
    const std::string base = render(spec);
    const auto edit = edits.find(hash_of(base));
    if (edit == edits.end()) continue;
    std::optional<std::string> source = apply_hunks(base, hunks_of(*edit));
    if (!source) continue;
    applied.insert(edit.key());
    spec.threads = launch_constant(*source, "kThreads");
    spec.shared_bytes = launch_constant(*source, "kSharedBytes");
    spec.generated = {{std::string(kWholeSource), std::move(*source)}};
  }
  if (!edits.is_object() || applied.size() != edits.size()) {
    fail(KILN_INVALID_ARGUMENT,
         "config field \"edits\" was made for other source than this config renders; make the edit "
         "again on what `kiln render` prints");
  }
}

class Editable final : public Operation {
 public:
  explicit Editable(std::unique_ptr<Operation> family) : family_(std::move(family)) {}

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    if (!is_edited(config)) return family_->kernels(config, target);
    require_editable(*family_);
    std::vector<KernelSpec> specs = family_->kernels(without_edits(config), target);
    apply_edits(config[kEditsField], specs);
    return specs;
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return family_->launcher(without_edits(config), loaded, target);
  }

  [[nodiscard]] const Json& descriptor() const override { return family_->descriptor(); }
  [[nodiscard]] int template_version() const override { return family_->template_version(); }
  [[nodiscard]] std::vector<Bucket> buckets() const override { return family_->buckets(); }
  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    return family_->candidates(bucket, target);
  }
  [[nodiscard]] Limits validate(const void* args, int device) const override {
    return family_->validate(args, device);
  }
  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return family_->bucket_for(batch);
  }
  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& target) const override {
    return family_->workspace_bytes(limits, target);
  }

 private:
  std::unique_ptr<Operation> family_;
};

}  // namespace

Config without_edits(Config config) {
  if (is_edited(config)) config.erase(kEditsField);
  return config;
}

void require_editable(const Operation& operation) {
  const Json& descriptor = operation.descriptor();
  if (!descriptor.value("batch_invariant", descriptor.at("op") == "gemm")) return;
  fail(KILN_UNSUPPORTED,
       "this operation is batch-invariant, and no check shows that an edited kernel keeps every "
       "row's bits; search its tile fields with the built-in proposer");
}

Config with_source(Config config, const KernelSpec& base, std::string_view source) {
  const std::string rendered = render(base);
  Json hunks = Json::array();
  for (const Hunk& hunk : diff_lines(rendered, source)) {
    hunks.push_back({hunk.line, hunk.erased, hunk.text});
  }
  Json edits = config.value(kEditsField, Json::object());
  edits.erase(hash_of(rendered));
  if (!hunks.empty()) edits[hash_of(rendered)] = {{"kernel", base.entry}, {"hunks", hunks}};
  if (edits.empty()) return without_edits(std::move(config));
  try {
    if (edits.dump().size() > kMostEditBytes) {
      fail(KILN_INVALID_ARGUMENT, "the changed lines take more than {} bytes; make a smaller edit",
           kMostEditBytes);
    }
  } catch (const Json::type_error&) {
    fail(KILN_INVALID_ARGUMENT, "the edited source is not UTF-8; save it in that encoding");
  }
  config[kEditsField] = std::move(edits);
  return config;
}

std::string patch_of(const Operation& operation, const Config& config, const Target& target) {
  static_cast<void>(operation.kernels(config, target));
  Json edits = config.value(kEditsField, Json::object());
  std::string patch;
  for (const KernelSpec& spec : operation.kernels(without_edits(config), target)) {
    const std::string base = render(spec);
    const auto edit = edits.find(hash_of(base));
    if (edit == edits.end()) continue;
    patch +=
        fmt::format("--- {0}.cu\n+++ {0}.cu\n{1}", spec.entry, patch_text(base, hunks_of(*edit)));
    edits.erase(edit);
  }
  return patch;
}

std::unique_ptr<Operation> make_editable(std::unique_ptr<Operation> family) {
  return std::make_unique<Editable>(std::move(family));
}

}  // namespace kiln
