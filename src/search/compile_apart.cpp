#include "search/compile_apart.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "compiler/compiler.h"
#include "render/render.h"
#include "support/error.h"
#include "tuner/protocol.h"
#include "tuner/supervisor.h"

namespace kiln::search {

std::string compile_apart(const KernelSpec& spec, const Target& target, int device, Seconds limit) {
  std::vector<std::string> command = worker_command(device);
  command.emplace_back("--compile");
  ChildProcess child(command);
  const Deadline deadline = deadline_in(limit);
  const Json request = {{"source", render(spec)}, {"entry", spec.entry}, {"arch", target.arch}};
  static_cast<void>(child.channel().send(to_line(request), deadline));
  std::string reply;
  switch (child.channel().receive(reply, deadline)) {
    case Channel::Status::kTimedOut:
      return fmt::format("compiling timed out after {:.3g} s", limit.count());
    case Channel::Status::kClosed:
      return "the compiler " + child.stop();
    case Channel::Status::kDone:
      break;
  }
  return Json::parse(reply).at("error");
}

int serve_as_compiler() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Channel channel(STDIN_FILENO);
  std::string request;
  if (channel.receive(request) != Channel::Status::kDone) return EXIT_FAILURE;
  std::string error;
  try {
    const Json job = Json::parse(request);
    compile(job.at("source"), job.at("entry"), job.at("arch").get<std::string>());
  } catch (const std::exception& exception) {
    error = exception.what();
  }
  const bool sent = channel.send(to_line({{"error", error}})) == Channel::Status::kDone;
  return sent ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace kiln::search
