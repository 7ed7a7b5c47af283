// Runs one program after another, and leaves the driver as it was after each.
#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <execinfo.h>
#include <csignal>
#include <map>
#include <thread>

#include "driver/cuda_api.hpp"
#include "protocol.hpp"
#include "sim/sim.hpp"
#include "worker/gates.hpp"
#include "worker/world.hpp"

namespace differential {
namespace {

template <class Work>
void attempt(Work work) {
  try {
    work();
  } catch (const Skip&) {
    // The calls made so far are in the journal, and the world knows their effects.
  }
}

void put_back(const Pool& pool) {
  if (!pool.is_default) {
    CALL(cuMemPoolDestroy, named(pool));
    return;
  }
  if (pool.changed) {
    for (const auto reuse : {CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES,
                             CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
                             CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES}) {
      int allowed = 1;
      CALL(cuMemPoolSetAttribute, named(pool), reuse, &allowed);
    }
    std::uint64_t none = 0;
    CALL(cuMemPoolSetAttribute, named(pool), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &none);
  }
  CALL(cuMemPoolTrimTo, named(pool), 0);
}

// A crash may not recur, and the stack tells whether it was the driver's or ours.
void print_stack_and_die(int signal) {
  std::array<void*, 32> frames{};
  backtrace_symbols_fd(frames.data(), backtrace(frames.data(), frames.size()), STDERR_FILENO);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void run_steps(const Program& program) {
  static const std::map<std::string, void (*)()> operations{
#define OPERATION(name, weight) {#name, steps::name},
#define PHRASE(names, weight)
#include "operations.def"
  };
  journal.step = 0;
  begin_program();
  journal.avoided = program.avoided;
  for (const Step& next : program.steps) {
    if (primary.spent) break;
    step = next;
    step_choices = {step.detail};
    journal.twins = one_in(4);
    attempt(operations.at(step.operation));
    ++journal.step;
  }
  journal.avoided.clear();
  step_choices = {};
  journal.twins = false;
  clean_up();
  note_violations();
}

}  // namespace

void note_violations() {
  if (!sim::present()) return;
  const std::vector<std::string> violations = sim::take_violations();
  journal.note("simulator", "", "");
  journal.answer("violation",
                 violations.empty() ? "none" : violations[0].substr(0, violations[0].find(':')));
}

void make_stream(unsigned stream) {
  const unsigned flags = stream < 4 ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
  CUstream* const made = &primary.streams[stream];
  primary.spent |= one_in(2) ? !TRY(cuStreamCreate, made, flags)
                             : !TRY(cuStreamCreateWithPriority, made, flags, 0);
}

void enter_context() {
  primary.spent = true;
  MUST(cuDevicePrimaryCtxRetain, &primary.handle, 0);
  MUST(cuCtxSetCurrent, primary.handle);
  MUST(cuEventCreate, &primary.ordering_event, CU_EVENT_DISABLE_TIMING);
  MUST(cuEventCreate, &primary.event, CU_EVENT_DISABLE_TIMING);
  void* word = nullptr;
  MUST(cuMemHostAlloc, &word, sizeof(std::uint32_t), CU_MEMHOSTALLOC_DEVICEMAP);
  gates.set_word(static_cast<std::uint32_t*>(word));
  primary.gate_word = reinterpret_cast<CUdeviceptr>(word);
  primary.spent = false;
  primary.streams = {CU_STREAM_LEGACY, CU_STREAM_PER_THREAD};
  for (unsigned stream = 2; stream < stream_count; ++stream) make_stream(stream);
}

void begin_program() {
  Pool& pool = world.pools.put(0, {.kind = "default", .is_default = true});
  world.default_pool = world.current_pool = &pool;
  CALL(cuDeviceGetDefaultMemPool, &pool.handle, 0);
  CALL(cuMemPoolGetAttribute, named(pool), CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &pool.used_before);
}

void clean_up() {
  gates.open();
  if (world.capture) finish_capture();
  if (world.thread_is_relaxed) steps::capture_mode();
  attempt(finish_child);
  primary.spent |= !TRY(cuCtxSynchronize);
  if (primary.spent) return;
  for (const Executable& executable : world.executables.all) {
    if (executable.handle) CALL(cuGraphExecDestroy, executable.handle);
  }
  for (const Graph& graph : world.graphs.all) {
    if (graph.handle) CALL(cuGraphDestroy, named(graph));
  }
  for (Block& block : world.blocks.all) {
    block.stream.reset();
    if (block.live) attempt([&] { release_block(block, legacy_stream); });
  }
  primary.spent |= !TRY(cuCtxSynchronize);
  if (world.current_pool != world.default_pool) {
    CALL(cuDeviceSetMemPool, 0, named(*world.default_pool));
  }
  for (const Pool& pool : world.pools.all) {
    if (pool.alive) put_back(pool);
  }
  world = {};
}

int serve() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};  // A dump of a CUDA process takes longer than the whole run.
  setrlimit(RLIMIT_CORE, &no_core);
  for (const int number : {SIGSEGV, SIGFPE, SIGABRT}) std::signal(number, print_stack_and_die);
  if (!dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL)) throw std::runtime_error(dlerror());

  primary.scratch.resize(largest_block);
  primary.pattern.resize(64 * kib + 1);  // odd, so that a misplaced piece of a copy shows
  for (char& byte : primary.pattern) byte = static_cast<char>(choose(256));
  primary.spent = !TRY(cuInit, 0);
  if (!primary.spent) attempt(enter_context);
  std::thread([] { gates.watch(); }).detach();

  for (std::vector<char> message(mib);;) {
    journal.flush();
    send(message_descriptor, primary.spent ? &reply_spent : &reply_ready, 1, MSG_NOSIGNAL);
    const ssize_t size = recv(message_descriptor, message.data(), message.size(), 0);
    if (size <= 0) _exit(0);  // The watchdog is still running.
    const std::string text(message.data(), size);
    std::size_t digits = 0;
    gates.set_limit(std::chrono::milliseconds(std::stoi(text, &digits)));
    run_steps(parse_program(text.substr(digits)));
  }
}

}  // namespace differential
