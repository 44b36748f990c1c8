// These run the real executable, with every GPU hidden from it.

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>
#include <fstream>
#include <map>
#include <sstream>
#include <thread>

#include "compiler/compiler.h"
#include "deploy/embedded_records.h"
#include "deploy/shipped_records.h"
#include "driver/context.h"
#include "runtime/serving_plan.h"
#include "support/json.h"
#include "tests/support/scratch_folder.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;
using Words = std::vector<std::string>;

const fs::path kBin = fs::canonical("/proc/self/exe").parent_path();
const std::string kLlama = kBin / "../examples/models/llama-3.1-8b.json";
const std::string kQwen = kBin / "../examples/models/qwen3-30b-a3b.json";
const std::string kAttention =
    R"({"op": "attention", "q_heads": 8, "kv_heads": 2, "head_dim": 64, "page_size": 16})";

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

struct Ending {
  int status = 0;
  std::string out;
  std::string err;
};

struct Cli {
  test::ScratchFolder folder;
  fs::path cache = folder.path() / "cache.db";
  fs::path out = folder.path() / "out";
  fs::path err = folder.path() / "err";
  std::string fake_gpus;  // as tests/programs/fake_driver.c takes them

  pid_t start(Words words, const std::string& input = "") const {
    const fs::path in = folder.path() / "in";
    std::ofstream(in) << input;
    words.insert(words.begin(), {"KILN_CACHE=" + cache.string(), kBin / "kiln"});
    if (!fake_gpus.empty()) {
      words.insert(words.begin(), {"CUDA_VISIBLE_DEVICES=0", "FAKE_GPUS=" + fake_gpus,
                                   "LD_LIBRARY_PATH=" + (kBin / "../fake_driver").string()});
    }
    words.insert(words.begin(), {"env", "CUDA_VISIBLE_DEVICES="});
    std::vector<char*> argv;
    for (std::string& word : words) argv.push_back(word.data());
    argv.push_back(nullptr);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    constexpr int kWrite = O_WRONLY | O_CREAT | O_TRUNC;
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, in.c_str(), O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), kWrite, 0600);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), kWrite, 0600);
    pid_t pid = 0;
    const int error = posix_spawnp(&pid, argv[0], &actions, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    REQUIRE(error == 0);
    return pid;
  }

  Ending run(Words words, const std::string& input = "") const {
    const pid_t pid = start(std::move(words), input);
    int status = 0;
    REQUIRE(waitpid(pid, &status, 0) == pid);
    REQUIRE(WIFEXITED(status));
    return {WEXITSTATUS(status), fs::is_regular_file(out) ? read_file(out) : "", read_file(err)};
  }

  Json json(Words words, const std::string& input = "") const {
    words.emplace_back("--json");
    const Ending ending = run(words, input);
    INFO(ending.out);
    INFO(ending.err);
    REQUIRE(ending.err.empty());
    REQUIRE(ending.status == 0);
    return Json::parse(ending.out);
  }
};

TEST_CASE_METHOD(Cli, "kiln prints its version") {
  CHECK(run({"--version"}).out == "kiln " KILN_VERSION "\n");
}

TEST_CASE_METHOD(Cli, "bad input exits with 2, names its cause on stderr and makes no cache") {
  const auto [words, cause] = GENERATE(table<Words, std::string>({
      {Words(), "prewarm"},
      {{"warm"}, "\"warm\" is not a kiln command; use one of cache, prewarm"},
      {{"cache", "clean"}, "\"clean\" is not a cache command; use one of ls, show"},
      {{"cache", "ls", "--cache", ""}, "--cache: the path is empty"},
      {{"compile"}, "DESC"},
      {{"compile", kBin}, "is a folder"},
      {{"bench", "[]"}, "list is empty"},
      {{"compile", "{"}, "not valid JSON"},
      {{"compile", "absent.json"}, "absent.json"},
      {{"compile", R"({"op": "attention", "heads": 8})"}, "heads"},
      {{"compile", kAttention, "--arch", "sm_1"}, "sm_90a"},
      {{"render", kAttention, "--kernel", "absent"}, "--kernel"},
      {{"render", kAttention, "--config", "[]"}, "must be an object"},
      {{"tune", kAttention, "--budget", "0"}, "--budget"},
      {{"check", kAttention, "--time-limit", "nan"}, "--time-limit"},
      {{"bench", "[7]"}, "\"name\""},
      {{"bench", R"([{"name": "a"}])", "--filter", "("}, "--filter"},
      {{"bench", R"([{"name": "a"}])", "--filter", "b"}, "--filter"},
      {{"bench", R"([{"name": "a", "configs": 1}])"}, "configs"},
      {{"prewarm", kLlama, "--tp", "3"}, "1, 2, 4, 8, 16, 32"},
      {{"prewarm", kLlama, "--tp", "0"}, "--tp"},
      {{"prewarm", kLlama, "--page-size", "-1"}, "page_size"},
      {{"prewarm", kLlama, "--kv-dtype", "int4"}, "--kv-dtype"},
      {{"prewarm", kLlama, "--arch", "sm_80,sm_1"}, "sm_1"},
      {{"prewarm", kLlama, "--shard", "0/4"}, "--shard"},
      {{"prewarm", kLlama, "--jobs", "0"}, "--jobs"},
      {{"prewarm", kLlama, "--max-tokens", "0"}, "--max-tokens"},
      {{"prewarm", kLlama, "--budget", "9"}, "--tune"},
      {{"prewarm", kLlama, "--write-records", "/dev/null"}, "no current H100 record"},
      {{"prewarm", "/dev/zero"}, "larger than"},
      {{"supported", R"({"op": "merge"})"}, "q_heads"},
      {{"prewarm", kBin}, "config.json"},
      {{"cache", "show", "abc"}, "kiln cache ls"},
  }));
  const Ending ending = run(words);
  CHECK_THAT(ending.err, ContainsSubstring(cause));
  CHECK(ending.status == 2);
  CHECK(ending.out.empty());
  CHECK_FALSE(fs::exists(cache));
}

TEST_CASE_METHOD(Cli, "output that a full disk loses makes the exit status 1") {
  out = "/dev/full";
  const Ending ending = run(GENERATE(Words{"--version"}, Words{"cache", "ls", "--json"},
                                     Words{"supported", kAttention}, Words{"render", kAttention}));
  CHECK(ending.status == 1);
  CHECK_THAT(ending.err, ContainsSubstring("cannot write"));
}

TEST_CASE_METHOD(Cli, "prewarm answers another format with those that it takes") {
  std::ofstream(folder.path() / "d.yaml") << "tp: 2\n";
  const Ending ending = run({"prewarm", folder.path() / "d.yaml"});
  CHECK(ending.status == 2);
  CHECK_THAT(ending.err, ContainsSubstring("config.json or its folder"));
}

TEST_CASE_METHOD(Cli, "commands that need a GPU fail with 1 without one") {
  const Ending ending = run({GENERATE("check", "tune"), kAttention});
  CHECK(ending.status == 1);
  CHECK_THAT(ending.err, ContainsSubstring("CUDA"));
}

TEST_CASE_METHOD(Cli, "supported answers by its exit status, with the reason, and makes no cache") {
  CHECK(json({"supported", kAttention})["descriptor"]["causal"] == true);
  const Ending refused =
      run({"supported", R"({"op": "attention", "q_heads": 8, "head_dim": 100})", "--json"});
  CHECK(refused.status == 2);
  CHECK(Json::parse(refused.out)["supported"] == false);
  CHECK_THAT(Json::parse(refused.out)["reason"], ContainsSubstring("head_dim"));
  CHECK_FALSE(fs::exists(cache));
}

TEST_CASE_METHOD(Cli, "a GPU before sm_80 is unsupported, whether present or named") {
  fake_gpus = "75:40";
  for (const auto& [words, arch] :
       {std::pair{Words{"supported", kAttention, "--json"}, "sm_75"},
        {Words{"supported", kAttention, "--json", "--arch", "sm_70"}, "sm_70"}}) {
    const Json answer = Json::parse(run(words).out);
    CHECK(answer["arch"] == arch);
    CHECK(answer["supported"] == false);
  }
  for (const Words& words : {Words{"compile", kAttention}, Words{"prewarm", kLlama}}) {
    const Ending ending = run(words);
    CHECK(ending.status == 2);
    CHECK_THAT(ending.err, ContainsSubstring("no kernels for sm_75"));
  }
}

TEST_CASE_METHOD(Cli, "prewarm starts CUDA only if the architecture does not describe each GPU") {
  const auto [gpus, arch, err] = GENERATE(table<std::string, std::string, std::string>({
      {"90:132 90:132", "sm_90a", ""},
      {"80:108", "sm_80", ""},
      {"90:114", "sm_90a", "cuInit(0)\n"},
      {"80:108 90:132", "sm_80", "cuInit(0)\n"},
  }));
  fake_gpus = gpus;
  const Ending ending = run({"prewarm", kLlama, "--dry-run", "--json"});
  CHECK(ending.err == err);
  CHECK(Json::parse(ending.out)["arch"] == arch);
}

TEST_CASE_METHOD(Cli, "prewarm names the MoE layers that it leaves out") {
  Json model = Json::parse(read_file(kQwen));
  model["scoring_func"] = "sqrtsoftplus";
  std::ofstream(folder.path() / "config.json") << model;
  const Ending ending = run({"prewarm", folder.path(), "--dry-run", "--json"});
  CHECK(ending.status == 0);
  CHECK_THAT(ending.err, ContainsSubstring("scoring_func"));
  CHECK(Json::parse(ending.out)["unserved"].size() == 1);
  CHECK_THAT(run({"prewarm", folder.path(), "--dry-run"}).out, ContainsSubstring("unserved: MoE"));
  CHECK(run({"prewarm", folder.path(), "--strict"}).status == 2);
  CHECK_FALSE(fs::exists(cache));
}

TEST_CASE_METHOD(Cli, "prewarm reports the scale that a model states") {
  const auto with_scalar = [&](int scalar) {
    Json model = Json::parse(read_file(kLlama));
    model["query_pre_attn_scalar"] = scalar;
    std::ofstream(folder.path() / "config.json") << model;
    return Words{"prewarm", folder.path(), "--dry-run"};
  };
  CHECK(json({"prewarm", kLlama, "--dry-run"}).at("attention_scale").is_null());
  CHECK(json(with_scalar(256))["attention_scale"] == 0.0625);
  CHECK_THAT(run(with_scalar(168)).out, ContainsSubstring("scale 0.07715167"));
  CHECK(run(with_scalar(0)).status == 2);
}

TEST_CASE_METHOD(Cli, "what compile stores, the cache commands and render show") {
  const Json cold = json({"compile", kAttention})["kernels"];
  const Json warm = json({"compile", "-"}, kAttention)["kernels"];
  REQUIRE_FALSE(cold.empty());
  REQUIRE(warm.size() == cold.size());
  for (std::size_t i = 0; i < cold.size(); ++i) {
    CHECK(cold[i]["cached"] == false);
    CHECK(warm[i]["cached"] == true);
    CHECK(warm[i]["key"] == cold[i]["key"]);
  }
  CHECK(json({"cache", "ls"})["entries"].size() == cold.size());
  CHECK(json({"cache", "ls", "--cache", folder.path() / "other.db"})["entries"].empty());

  const std::string prefix = cold[0]["key"].get<std::string>().substr(0, 12);
  const Json shown = json({"cache", "show", prefix});
  CHECK(shown["descriptor"]["q_heads"] == 8);
  CHECK(shown["registers"] == cold[0]["registers"]);
  const std::string source = run({"cache", "show", prefix, "--source"}).out;
  CHECK_THAT(source, ContainsSubstring("__global__"));
  CHECK(json({"render", kAttention, "--kernel", cold[0]["entry"]})["kernels"][0]["source"] ==
        source);
}

TEST_CASE_METHOD(Cli, "a config may still name a retired field") {
  const auto [descriptor, config] = GENERATE(table<std::string, std::string>(
      {{R"({"op": "delta_rule", "heads": 2, "head_dim": 128})", R"({"step_ahead": 132})"},
       {R"({"op": "moe", "experts": 8, "top_k": 2, "hidden": 256, "intermediate": 128})",
        R"({"token_prefetch_rounds": 3})"}}));
  const Json kernels = json({"render", descriptor, "--config", config})["kernels"];
  REQUIRE_FALSE(kernels.empty());
  CHECK(kernels == json({"render", descriptor, "--config", "{}"})["kernels"]);
}

TEST_CASE_METHOD(Cli, "prewarm compiles a model's kernels once, for any GPU of the architecture") {
  const Json planned = json({"prewarm", kQwen, "--dry-run"});
  REQUIRE(planned["ops"].size() == 4);
  CHECK(planned["ops"][0]["head_dim"] == 128);
  CHECK(planned["ops"][1]["intermediate"] == 768);
  CHECK(planned["ops"][3]["rope_dim"] == 128);
  CHECK_FALSE(fs::exists(cache));

  const std::string shipped_build = parse_records(embedded_records()).at(0).compiler_version;
  const Json cold = json({"prewarm", kQwen});
  const Json warm = json({"prewarm", kQwen});
  CHECK(cold["compiled"] > 0);
  CHECK(cold["compiled"] == planned["missing"]);
  CHECK(cold["adopted"] == planned["adopted"]);
  CHECK((cold["adopted"] > 0) == (compiler_info().version == shipped_build));
  CHECK(warm["adopted"] == 0);
  CHECK(warm["compiled"] == 0);
  CHECK(warm["cached"] == cold["compiled"]);
  for (const Json& descriptor : planned["ops"]) {
    const Json kernels = json({"compile", descriptor.dump()})["kernels"];
    for (const Json& kernel : kernels) CHECK(kernel["cached"] == true);
  }

  if (cold["adopted"] > 0) {
    const fs::path written = folder.path() / "records.json";
    CHECK(json({"prewarm", kQwen, "--write-records", written})["records"] == cold["adopted"]);
    CHECK_THAT(std::string(embedded_records()),
               ContainsSubstring(Json::parse(read_file(written))["tunings"][0].dump()));
  }

  cache::Store store(cache, [](const std::string& fault) { FAIL(fault); });
  for (const auto& [gpu, sm_count] :
       {std::pair{"NVIDIA H100 80GB HBM3", 132}, {"NVIDIA H20", 78}}) {
    Target target = arch_target("sm_90a");
    target.gpu = gpu;
    target.sm_count = sm_count;
    for (const Json& descriptor : planned["ops"]) {
      const ServingPlan plan = plan_serving(store, *make_operation(descriptor), target);
      CHECK_NOTHROW(KernelProvider(store, OnMiss::kFail).provide(plan.specs, target, descriptor));
    }
  }
}

// Of operations with one small kernel each.
std::string write_recorded_merges(const fs::path& folder, int count) {
  const fs::path path = folder / "recorded.jsonl";
  std::ofstream file(path);
  for (int i = 1; i <= count; ++i) {
    file << Json{{"op", "merge"}, {"q_heads", 8}, {"value_dim", 8 * i}} << '\n';
  }
  return path;
}

TEST_CASE_METHOD(Cli, "prewarm's shards compile each kernel of each architecture once") {
  const Words prewarm = {"prewarm", "--arch", "sm_80",
                         "--arch",  "sm_90a", write_recorded_merges(folder.path(), 2)};
  const auto with = [&](const Words& more) {
    Words words = prewarm;
    words.insert(words.end(), more.begin(), more.end());
    return json(words);
  };
  const Json planned = with({"--dry-run"});
  CHECK(planned["archs"] == Json::array({"sm_80", "sm_90a"}));
  int compiled = 0;
  for (const char* shard : {"1/3", "2/3", "3/3"}) {
    const Json part = with({"--shard", shard});
    CHECK(part["cached"] == 0);
    CHECK(part["compiled"] > 0);
    compiled += part["compiled"].get<int>();
  }
  CHECK(compiled == planned["missing"]);
  CHECK(with({})["compiled"] == 0);
}

TEST_CASE_METHOD(Cli, "an interrupted prewarm keeps its kernels, and resumes") {
  const std::string recorded = write_recorded_merges(folder.path(), 12);
  const int total = json({"prewarm", recorded, "--dry-run"})["missing"];
  const pid_t pid = start({"prewarm", recorded, "--jobs", "1"});
  int status = 0;
  while (!fs::exists(cache)) {
    REQUIRE(waitpid(pid, &status, WNOHANG) == 0);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  // Not SIGINT, which a test that runs in the background inherits as ignored.
  REQUIRE(kill(pid, SIGTERM) == 0);
  REQUIRE(waitpid(pid, &status, 0) == pid);
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM));
  CHECK_THAT(read_file(err), ContainsSubstring("run the same command to resume"));

  const Json resumed = json({"prewarm", recorded});
  CHECK(resumed["cached"] > 0);
  CHECK(resumed["compiled"] > 0);
  CHECK(resumed["cached"].get<int>() + resumed["compiled"].get<int>() == total);
}

TEST_CASE_METHOD(Cli, "prewarm --tune without the deployment's GPU fails before it compiles") {
  const Ending without = run({"prewarm", kLlama, "--tune"});
  CHECK(without.status == 1);
  CHECK_THAT(without.err, ContainsSubstring("--tune times kernels on a GPU"));
  fake_gpus = "80:108";
  const Ending another = run({"prewarm", kLlama, "--tune", "--arch", "sm_90a"});
  CHECK(another.status == 2);
  CHECK_THAT(another.err, ContainsSubstring("sm_80"));
  CHECK_FALSE(fs::exists(cache));
}

TEST_CASE_METHOD(Cli, "a cache that cannot be written fails prewarm but not compile") {
  std::ofstream(folder.path() / "file") << "not a folder";
  cache = folder.path() / "file/cache.db";
  const Ending compiled = run({"compile", kAttention});
  CHECK(compiled.status == 0);
  CHECK_THAT(compiled.err, ContainsSubstring(cache));
  CHECK(run({"prewarm", kLlama}).status == 1);
}

TEST_CASE_METHOD(Cli, "prewarm neither overwrites a stranger's file nor overlooks lost records") {
  const fs::path ops = folder.path() / "ops.jsonl";
  const fs::path notes = folder.path() / "notes";
  std::ofstream(ops) << R"({"op": "append", "kv_heads": 8, "head_dim": 128, "page_size": 16})";
  std::ofstream(notes) << "not Kiln's";
  const Json warmed = json({"prewarm", ops});
  CHECK(run({"prewarm", ops, "--write-records", notes}).status == 2);
  CHECK(read_file(notes) == "not Kiln's");

  if (warmed["adopted"] == 0) SKIP("the shipped records are of another NVRTC");
  const fs::path bundle = folder.path() / "bundle";
  const fs::path layer = folder.path() / "layer.db";
  json({"cache", "export", bundle, "--only", "binaries"});
  json({"cache", "import", bundle, "--cache", layer});
  const Ending lost = run({"prewarm", ops, "--cache", notes, "--cache-layer", layer});
  CHECK(lost.status == 1);
  CHECK_THAT(lost.err, ContainsSubstring("did not keep the shipped tuning records"));
}

TEST_CASE_METHOD(Cli, "bench plans the rows and configs that it can, and names the others") {
  const Json report = json({"bench", "-", "--dry-run", "--filter", "^moe/"}, R"([
    {"name": "moe/plain", "experts": 8, "top_k": 2, "hidden": 256, "intermediate": 128,
     "tokens": 4, "configs": [{}, {"no_such_key": 1}]},
    {"name": "moe/int8", "experts": 8, "top_k": 2, "hidden": 256, "intermediate": 128,
     "tokens": 4, "weights": "int8"},
    {"name": "filtered out"}])");
  REQUIRE(report["results"].size() == 1);
  CHECK(report["results"][0]["name"] == "moe/plain");
  REQUIRE(report["skipped"].size() == 2);
  CHECK_THAT(report["skipped"][0]["reason"], ContainsSubstring("no_such_key"));
  CHECK_THAT(report["skipped"][1]["reason"], ContainsSubstring("int8"));
}

TEST_CASE_METHOD(Cli, "doctor tells a missing GPU from a broken cache") {
  const Json checks = json({"doctor"})["checks"];
  std::map<std::string, std::string> status;
  for (const Json& check : checks) status[check["name"]] = check["status"];
  CHECK(status["nvrtc"] == "ok");
  CHECK(status["gpu"] == "warning");
  CHECK(status["cache"] == "ok");

  cache = folder.path();
  const Ending broken = run({"doctor"});
  CHECK(broken.status == 1);
  CHECK_THAT(broken.out, ContainsSubstring(cache));
}

}  // namespace
}  // namespace kiln
