#include <dlfcn.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <array>
#include <atomic>
#include <climits>
#include <csignal>
#include <cstdarg>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "logged_process.hpp"

// These replace libc's, so that no test reaches the machine's own log.
extern "C" {
void openlog(const char* /*ident*/, int /*option*/, int /*facility*/) { std::abort(); }

void syslog(int priority, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::fprintf(stderr, "<%d>", priority);
  std::vfprintf(stderr, format, arguments);
  std::fputc('\n', stderr);
  va_end(arguments);
}

// What _FORTIFY_SOURCE calls instead.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
void __syslog_chk(int priority, int /*flag*/, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::fprintf(stderr, "<%d>", priority);
  std::vfprintf(stderr, format, arguments);
  std::fputc('\n', stderr);
  va_end(arguments);
}
}

namespace poolshim {
namespace {

using log::Feature;
using nlohmann::json;
using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;
using testing::StartsWith;

using Log = LoggedProcess;
using LogSink = LoggedProcess;
using LogFork = LoggedProcess;

constexpr const char* warnings_only = "POOLSHIM_LOG_LEVEL=warning";
constexpr const char* every_call = "POOLSHIM_LOG_LEVEL=call";
constexpr const char* no_usage = "poolshim: summary: nothing was substituted";

std::vector<log::Usage> some_usage() { return {{0, Feature::async, 5, 4, 300, 400, 100}}; }

void log_one_of_each() {
  log::add_summary_source(some_usage);
  log::call({.name = "cuMemAllocAsync", .bytes = 64, .pointer = 0xa00, .stream = 0, .device = 1});
  log::decision(0, "GRID A100-20C", Feature::async, "pool", "the driver reports no memory pools");
  log::warning("", "careful");
}

void log_numbered_calls(std::uint64_t count) {
  for (std::uint64_t n = 0; n < count; ++n) log::call({.name = "cuMemAlloc", .bytes = n});
}

void close_all_but_standard_streams() {
  for (int descriptor = 3; descriptor < 256; ++descriptor) close(descriptor);
}

std::string sink_variable(int descriptor) {
  return "POOLSHIM_LOG=fd:" + std::to_string(descriptor);
}

using Relay = void (*)(void (*)());

Relay relay_in(const char* library, const char* name = "relay") {
  return reinterpret_cast<Relay>(dlsym(dlopen(library, RTLD_NOW), name));
}

TEST_F(Log, TextEventsComeInOrder) {
  EXPECT_THAT(
      run({every_call}, log_one_of_each),
      ElementsAre(
          StartsWith(
              "poolshim: cuMemAllocAsync -> 0: bytes=64 pointer=0xa00 stream=0x0 device=1 thread="),
          "poolshim: device 0 (GRID A100-20C): async -> pool: the driver reports no memory pools",
          "poolshim: warning: careful",
          "poolshim: summary: device 0: async: 5 calls, 4 hits; bytes: 300 peak used, 400 peak "
          "reserved, 100 live"));
}

TEST_F(Log, JsonEventsHaveTheDocumentedFields) {
  EXPECT_THAT(run({every_call, "POOLSHIM_LOG=log.jsonl"}, log_one_of_each), IsEmpty());
  json events;
  for (const std::string& line : lines_of("log.jsonl")) {
    json event = json::parse(line);
    EXPECT_EQ(event.at("schema"), 1);
    EXPECT_GT(event.at("time"), 1e9);
    EXPECT_EQ(event.value("thread", event.at("pid")), event.at("pid"));
    for (const char* checked : {"schema", "time", "pid", "thread"}) event.erase(checked);
    events.push_back(event);
  }
  EXPECT_EQ(events, json::parse(R"([
    {"event": "call", "call": "cuMemAllocAsync", "result": 0, "bytes": 64, "pointer": "0xa00",
     "stream": "0x0", "device": 1},
    {"event": "decision", "device": 0, "device_name": "GRID A100-20C", "feature": "async",
     "choice": "pool", "reason": "the driver reports no memory pools"},
    {"event": "warning", "message": "careful"},
    {"event": "summary", "device": 0, "feature": "async", "calls": 5, "hits": 4,
     "peak_used": 300, "peak_reserved": 400, "live": 100}])"));
}

TEST_F(Log, LevelSelectsTheEvents) {
  EXPECT_THAT(run({"POOLSHIM_LOG_LEVEL=off", "POOLSHIM_LOG=log"}, log_one_of_each), IsEmpty());
  EXPECT_FALSE(std::filesystem::exists("log"));
  EXPECT_THAT(run({}, log_one_of_each), ElementsAre("poolshim: warning: careful"));
  EXPECT_THAT(run({"POOLSHIM_LOG=stderr"}, log_one_of_each),
              ElementsAre(HasSubstr("-> pool"), HasSubstr("careful"), HasSubstr("summary")));
}

TEST_F(Log, UnknownVariablesAreReportedAtOpen) {
  EXPECT_THAT(run({"POOLSHIM_MOOD=fast"}, [] {}), ElementsAre(HasSubstr("POOLSHIM_MOOD")));
}

TEST_F(Log, AnyTextStaysOneValidLine) {
  const auto warn = [] { log::warning("", "a\nb\x1b\xff\""); };
  EXPECT_THAT(run({}, warn), ElementsAre("poolshim: warning: a\\x0ab\\x1b\xff\""));
  const auto lines = run({"POOLSHIM_LOG_FORMAT=jsonl"}, warn);
  ASSERT_THAT(lines, SizeIs(1));
  EXPECT_EQ(json::parse(lines[0]).at("message"), "a\nb\x1b\uFFFD\"");
}

TEST_F(Log, LongestCallEventIsWhole) {
  const auto lines = run({every_call, "POOLSHIM_LOG_FORMAT=jsonl"}, [] {
    log::call({std::string(500, 'x'), INT_MIN, UINT64_MAX, UINT64_MAX, UINT64_MAX, INT_MIN});
  });
  EXPECT_EQ(json::parse(lines.at(0)).at("stream"), "0xffffffffffffffff");
}

TEST_F(Log, DecisionIsRepeatedOnlyWhenItChanges) {
  const auto lines = run({"POOLSHIM_LOG=stderr"}, [] {
    log::decision(0, "", Feature::async, "native", "a");
    log::decision(0, "", Feature::async, "native", "b");
    log::decision(1, "", Feature::async, "native", "c");
    log::decision(log::no_device, "", Feature::pinned, "cache", "d");
    log::decision(0, "", Feature::async, "pool", "e");
  });
  EXPECT_THAT(lines, ElementsAre(EndsWith(": a"), EndsWith(": c"),
                                 "poolshim: host: pinned -> cache: d", EndsWith(": e"), no_usage));
}

TEST_F(Log, RepeatedWarningIsCountedAtExit) {
  const auto lines = run({}, [] {
    for (int n = 0; n < 3; ++n) log::warning("cuA", "size " + std::to_string(n), "size");
    log::warning("cuB", "size 9", "size");
  });
  EXPECT_THAT(lines, ElementsAre(HasSubstr("cuA: size 0"), HasSubstr("cuB: size 9"),
                                 AllOf(HasSubstr("cuA: size 0"), EndsWith("(3 times in all)"))));
}

TEST_F(Log, KindsOfWarningAreBounded) {
  const auto lines = run({}, [] {
    for (int n = 0; n < 1000; ++n) log::warning("", std::to_string(n));
  });
  ASSERT_THAT(lines, SizeIs(258));
  EXPECT_THAT(lines.back(), AllOf(HasSubstr("too many kinds"), EndsWith("(744 times in all)")));
}

TEST_F(Log, WarningNamesTheLibraryBeyondTheRuntime) {
  const auto lines = run({}, [] {
    relay_in(CUSTOMER_LIBRARY)(
        [] { relay_in(RUNTIME_LIBRARY)([] { log::warning("cuA", "no"); }); });
  });
  EXPECT_THAT(lines, ElementsAre("poolshim: warning: cuA: no (called from libcustomer.so)"));
}

void meet_obstacles_twice() {
  relay_in(CUSTOMER_LIBRARY)([] {
    for (int round = 0; round < 2; ++round) {
      log::emulated(log::Obstacle::masked, "cuA", 115);
      log::emulated(log::Obstacle::masked, "cuA", 102);
      log::emulated(log::Obstacle::limit, "cuB");
      log::emulated(log::Obstacle::injected, "cuB");
    }
  });
}

TEST_F(Log, ObstacleIsWrittenOnceFromTheDecisionLevel) {
  EXPECT_THAT(run({warnings_only}, meet_obstacles_twice), IsEmpty());
  EXPECT_THAT(
      run({"POOLSHIM_LOG=stderr"}, meet_obstacles_twice),
      ElementsAre("poolshim: emulated: masked: cuA, attribute 115 (called from libcustomer.so)",
                  HasSubstr("attribute 102"), "poolshim: emulated: limit: cuB",
                  "poolshim: emulated: injected: cuB (called from libcustomer.so)", no_usage));
}

TEST_F(Log, ObstacleHasTheDocumentedFields) {
  EXPECT_THAT(run({"POOLSHIM_LOG=stderr", "POOLSHIM_LOG_FORMAT=jsonl"}, meet_obstacles_twice),
              testing::IsSupersetOf(
                  {EndsWith(R"("event":"emulated","kind":"masked","call":"cuA","attribute":115,)"
                            R"("library":"libcustomer.so"})"),
                   EndsWith(R"("event":"emulated","kind":"limit","call":"cuB"})")}));
}

TEST_F(Log, WarningsAndDecisionsSurviveACrash) {
  const pid_t child = start([] {
    open_log({every_call, "POOLSHIM_LOG=log"});
    log_one_of_each();
    raise(SIGKILL);
  });
  EXPECT_EQ(exit_status(child), 128 + SIGKILL);
  EXPECT_THAT(lines_of("log"), SizeIs(3));
}

TEST_F(Log, SummaryFollowsOtherLibrariesDestructors) {
  const auto lines = run({every_call}, [] {
    relay_in(CUSTOMER_LIBRARY, "call_from_destructor")([] { log::call({.name = "cuMemFree"}); });
  });
  EXPECT_THAT(lines, ElementsAre(HasSubstr("cuMemFree"), no_usage));
}

TEST_F(Log, EventsAfterTheSummaryAreStillWritten) {
  const auto lines = run({every_call}, [] {
    log::add_summary_source([] {
      on_exit([](int, void*) { log::call({.name = "cuMemFree"}); }, nullptr);
      return std::vector<log::Usage>{};
    });
  });
  EXPECT_THAT(lines, ElementsAre(no_usage, HasSubstr("cuMemFree")));
}

TEST_F(Log, ThreadsLoseAndReorderNothing) {
  run({every_call, "POOLSHIM_LOG=log.jsonl"}, [] {
    std::array<std::jthread, 4> threads;
    for (std::jthread& thread : threads) thread = std::jthread(log_numbered_calls, 1000);
  });
  std::map<int, int> counts;
  for (const std::string& line : lines_of("log.jsonl")) {
    const json event = json::parse(line);
    if (event.at("event") != "call") continue;
    ASSERT_EQ(event.at("bytes"), counts[event.at("thread").get<int>()]++);
  }
  EXPECT_THAT(counts, AllOf(SizeIs(4), testing::Each(testing::Pair(testing::_, 1000))));
}

TEST_F(Log, IsNoCancellationPoint) {
  const auto lines = run({}, [] {
    std::jthread([] {
      pthread_cancel(pthread_self());
      log::warning("", "first");
      pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    }).join();
    log::warning("", "second");
  });
  EXPECT_THAT(lines, SizeIs(2));
}

TEST_F(LogSink, PathIsExpandedAndAppendedTo) {
  utsname system{};
  uname(&system);
  const auto log_once = [] {
    clearenv();
    setenv("SLURM_PROCID", "1", 1);
    setenv("OMPI_COMM_WORLD_RANK", "3", 1);
    setenv("RANK", "captain", 1);
    open_log({"POOLSHIM_LOG=%h-%r-%%p"});
  };
  ASSERT_EQ(exit_status(start(log_once)), 0);
  ASSERT_EQ(exit_status(start(log_once)), 0);
  EXPECT_THAT(lines_of(std::string(system.nodename) + "-3-%p"), ElementsAre(no_usage, no_usage));
}

TEST_F(LogSink, UnwritableSinkGetsOneWarningAndKeepsErrno) {
  ASSERT_EQ(mkfifo("unread", 0600), 0);
  for (const char* sink : {"POOLSHIM_LOG=missing/log", "POOLSHIM_LOG=/dev/full",
                           "POOLSHIM_LOG=fd:999", "POOLSHIM_LOG=unread"}) {
    const auto lines = run({sink}, [] {
      errno = EDOM;
      log_one_of_each();
      EXPECT_EQ(errno, EDOM);
    });
    EXPECT_THAT(lines, ElementsAre(HasSubstr("cannot write the log"))) << sink;
  }
}

TEST_F(LogSink, ClosedPipeDoesNotKillTheProgram) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  close(ends[0]);
  const auto lines = run({sink_variable(ends[1]).c_str()}, [] {
    signal(SIGPIPE, SIG_DFL);
    log_one_of_each();
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    EXPECT_EQ(sigismember(&blocked, SIGPIPE), 0);
  });
  close(ends[1]);
  EXPECT_THAT(lines, ElementsAre(HasSubstr("Broken pipe")));
}

TEST_F(LogSink, FileSizeLimitDoesNotKillTheProgram) {
  const auto lines = run({every_call, "POOLSHIM_LOG=log"}, [] {
    const rlimit limit{1 << 20, 1 << 20};
    setrlimit(RLIMIT_FSIZE, &limit);
    log::warning("", std::string(2 << 20, 'x'));
  });
  EXPECT_THAT(lines, ElementsAre(HasSubstr("File too large")));
}

TEST_F(LogSink, PathIsReopenedWhenTheProgramReusesItsDescriptor) {
  run({warnings_only, "POOLSHIM_LOG=log"}, [] {
    log::warning("", "before");
    close_all_but_standard_streams();
    for (int n = 0; n < 32; ++n) open("data", O_WRONLY | O_CREAT | O_APPEND, 0600);
    std::filesystem::create_directory("elsewhere");
    std::filesystem::current_path("elsewhere");
    log::warning("", "after");
  });
  EXPECT_THAT(lines_of("data"), IsEmpty());
  EXPECT_THAT(lines_of("log"), ElementsAre(EndsWith("before"), EndsWith("after")));
}

TEST_F(LogSink, DescriptorIsDroppedWhenTheProgramReusesIt) {
  const int descriptor = creat("log", 0600);
  const auto lines = run({sink_variable(descriptor).c_str()}, [&] {
    log::warning("", "before");
    dup2(creat("data", 0600), descriptor);
    log::warning("", "after");
  });
  close(descriptor);
  EXPECT_THAT(lines, ElementsAre(HasSubstr("the program has closed it")));
  EXPECT_THAT(lines_of("data"), IsEmpty());
  EXPECT_THAT(lines_of("log"), ElementsAre(EndsWith("before")));
}

TEST_F(LogSink, DescriptorThatWasNotInheritedIsLeftAlone) {
  const int descriptor = open("data", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  EXPECT_THAT(run({sink_variable(descriptor).c_str()}, log_one_of_each),
              ElementsAre(HasSubstr("not inherited")));
  close(descriptor);
  EXPECT_THAT(lines_of("data"), IsEmpty());
}

TEST_F(LogSink, FileDoesNotTakeAClosedStandardStreamsNumber) {
  const pid_t child = start([] {
    close(STDIN_FILENO);
    open_log({"POOLSHIM_LOG=log"});
    EXPECT_EQ(fcntl(STDIN_FILENO, F_GETFD), -1);
  });
  EXPECT_EQ(exit_status(child), 0);
  EXPECT_THAT(lines_of("log"), ElementsAre(no_usage));
}

// A packet socket shows where each write begins and ends.
TEST_F(LogSink, WritesToAnythingButAFileAreWholeLinesWithinPipeBuf) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
  const pid_t child = start([&] {
    open_log({every_call, sink_variable(ends[1]).c_str()});
    log_numbered_calls(3000);
  });
  close(ends[1]);
  std::ptrdiff_t lines = 0;
  std::array<char, 2 * std::size_t{PIPE_BUF}> packet{};
  for (ssize_t size = 0; (size = read(ends[0], packet.data(), packet.size())) > 0;) {
    EXPECT_LE(size, PIPE_BUF);
    EXPECT_EQ(packet.at(size - 1), '\n');
    lines += std::count(packet.begin(), packet.begin() + size, '\n');
  }
  close(ends[0]);
  EXPECT_EQ(exit_status(child), 0);
  EXPECT_EQ(lines, 3001);
}

TEST_F(LogSink, LongLineArrivesWholeThroughANonBlockingPipe) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  fcntl(ends[1], F_SETFL, O_NONBLOCK);
  const std::string message(std::size_t{1} << 20, 'x');
  const pid_t child = start([&] {
    open_log({warnings_only, sink_variable(ends[1]).c_str()});
    log::warning("", message);
  });
  close(ends[1]);
  std::string received;
  std::array<char, 512> piece{};
  for (ssize_t size = 0; (size = read(ends[0], piece.data(), piece.size())) > 0;) {
    received.append(piece.data(), size);
  }
  close(ends[0]);
  EXPECT_EQ(exit_status(child), 0);
  EXPECT_TRUE(received == "poolshim: warning: " + message + "\n");
}

TEST_F(LogSink, SyslogGetsOneMessageAnEventWithItsPriority) {
  const auto lines = run({every_call, "POOLSHIM_LOG=syslog"}, [] {
    log_numbered_calls(2);
    log::warning("", "100%s");
  });
  EXPECT_THAT(lines, ElementsAre(StartsWith("<15>poolshim: cuMemAlloc"), StartsWith("<15>"),
                                 "<12>poolshim: warning: 100%s", StartsWith("<14>")));
}

TEST_F(LogFork, ChildRepeatsNothingOfItsParents) {
  const auto lines = run({every_call}, [] {
    log::add_summary_source(some_usage);
    log::warning("", "twice");
    log::warning("", "twice");
    log::call({.name = "cuMemFree"});
    EXPECT_EQ(exit_status(start([] {})), 0);
  });
  EXPECT_THAT(lines, ElementsAre(EndsWith("twice"), HasSubstr("cuMemFree"),
                                 EndsWith("(2 times in all)"), HasSubstr("5 calls")));
}

TEST_F(LogFork, ChildHasItsOwnPidAndAFileOnlyOnceItLogs) {
  run({every_call, "POOLSHIM_LOG=%p.jsonl"}, [] {
    log::call({.name = "cuParent"});
    const pid_t silent = start([] {});
    const pid_t child = start([] { log::call({.name = "cuChild"}); });
    ASSERT_EQ(exit_status(silent) + exit_status(child), 0);
    EXPECT_FALSE(std::filesystem::exists(std::to_string(silent) + ".jsonl"));
    const auto lines = lines_of(std::to_string(child) + ".jsonl");
    ASSERT_THAT(lines, SizeIs(1));
    EXPECT_EQ(json::parse(lines[0]).at("pid"), child);
    EXPECT_EQ(json::parse(lines[0]).at("thread"), child);
  });
}

TEST_F(LogFork, ChildCanLogThoughAnotherThreadWasLogging) {
  run({every_call, "POOLSHIM_LOG=/dev/null"}, [] {
    // Once its buffer has grown the thread allocates nothing, which the sanitizers need for a fork.
    std::atomic<bool> warm = false;
    const std::jthread busy([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); warm = true) log_numbered_calls(3000);
    });
    while (!warm) std::this_thread::yield();
    for (int n = 0; n < 20; ++n) {
      const pid_t child = start([] {
        log::warning("", "from the child");
        _exit(0);
      });
      ASSERT_EQ(exit_status(child), 0);
    }
  });
}

}  // namespace
}  // namespace poolshim
