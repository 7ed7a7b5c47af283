#include "cli/run/run.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <stdexcept>

#include "cli/process/library_path.hpp"
#include "cli/process/scratch.hpp"
#include "cli/run/log_relay.hpp"
#include "cli/run/run_summary.hpp"
#include "cli/run/wrapped_child.hpp"

namespace poolshim::cli {
namespace {

[[noreturn]] void become(const Command& command, Environment& environment) {
  const std::string library = library_path();
  if (!fits_in_preload(library)) {
    throw std::runtime_error(
        fmt::format("LD_PRELOAD cannot hold {}, which has a space, colon or $ in it; move the "
                    "installation, or leave out --no-summary and the mode `off`",
                    library));
  }
  environment.preload(library);
  execute(command, environment);
}

// With %p in its path, the relay keeps a file open for each of the command's processes.
void allow_many_files() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

// Returns the status from waitpid.
int run_and_summarise(const Command& command, Environment& environment, const Options& options) {
  WrappedChild child;
  const Scratch scratch;
  RunSummary summary;
  LogRelay relay(options, scratch, [&](const Event& event) { summary.add(event); });
  environment.preload(scratch.preloadable(library_path()));
  relay.divert(environment);

  child.start(command, environment);
  allow_many_files();
  const int status = child.wait([&] { relay.pass_on(); });
  relay.finish();
  summary.print(status);
  return status;
}

}  // namespace

int run(const RunRequest& request, Environment environment) {
  const Options options = environment.options();
  if (request.no_summary || options.mode == Mode::off) become(request.command, environment);
  const int status = run_and_summarise(request.command, environment, options);
  return WIFSIGNALED(status) ? die_by(WTERMSIG(status)) : WEXITSTATUS(status);
}

}  // namespace poolshim::cli
