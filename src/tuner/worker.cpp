#include "tuner/worker.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "tuner/channel.h"
#include "tuner/protocol.h"
#include "tuner/testbed.h"

namespace kiln {
namespace {

Json answer(Testbed& testbed, const Json& request) {
  for (const auto& [key, hex] : request.at("binaries").items()) {
    testbed.add_binary(key, from_hex(hex.get_ref<const std::string&>()));
  }
  if (request.contains("config")) {
    const TrialResult result =
        testbed.run_trial(request.at("config"), request.at("mode"), request.at("seed"));
    Json reply = encode_result(result);
    reply["idle_kernels"] = result.idle_kernels;
    return reply;
  }
  const Work work = testbed.build_problem(request.at("descriptor"), request.at("workload"));
  testbed.run_reference();
  return {{"bytes", work.bytes}, {"flops", work.flops}};
}

}  // namespace

int serve_as_worker(int device) {
  // If the parent died before this call, the first send fails instead.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // What a kernel prints must not reach the host's stdout.
  dup2(STDERR_FILENO, STDOUT_FILENO);
  Channel channel(STDIN_FILENO);
  const auto reply = [&](const Json& message) {
    std::fflush(stdout);
    return channel.send(to_line(message)) == Channel::Status::kDone;
  };
  try {
    Testbed testbed(device);
    bool connected = reply({{"ready", true}});
    for (std::string line; connected && channel.receive(line) == Channel::Status::kDone;) {
      connected = reply(answer(testbed, Json::parse(line)));
    }
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    reply({{"error", error.what()}});
    return EXIT_FAILURE;
  }
}

}  // namespace kiln
