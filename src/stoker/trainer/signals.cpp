#include "stoker/trainer/signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <string>

namespace stoker {

Stopped::Stopped(int signal)
    : runtime_error(std::string("the run was stopped by ") +
                    (signal == SIGINT ? "Ctrl-C" : "SIGTERM")),
      signal_(signal) {}

namespace trainer {
namespace {

using Action = struct sigaction;

std::atomic<int> noted_signal = 0;
std::atomic<bool> is_answered = false;
std::atomic<pid_t> owner = 0;

std::mutex mutex;  ///< For what follows, which the handler only reads.
int watchers = 0;
Action outer_sigterm;
Action outer_sigint;

void put_back(int signal) {
  sigaction(signal, signal == SIGTERM ? &outer_sigterm : &outer_sigint, nullptr);
}

void handle(int signal) {
  // A forked child inherits the handler, but has no loop that would look at the note.
  if (getpid() != owner || (signal == SIGINT && noted_signal != 0)) {
    put_back(signal);
    raise(signal);
  } else {
    noted_signal = signal;
  }
}

void take(int signal) {
  Action action{};
  action.sa_handler = &handle;
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
}

/// Unless the program has set a handler of its own since.
void release(int signal) {
  Action present{};
  sigaction(signal, nullptr, &present);
  if (present.sa_handler == &handle) put_back(signal);
}

}  // namespace

StopSignals::StopSignals() {
  const std::scoped_lock lock(mutex);
  if (owner.exchange(getpid()) != getpid()) watchers = 0;
  if (watchers++ > 0) return;
  release(SIGTERM);  // As inherited from a parent's run.
  release(SIGINT);
  sigaction(SIGTERM, nullptr, &outer_sigterm);
  sigaction(SIGINT, nullptr, &outer_sigint);
  if (outer_sigterm.sa_handler != SIG_IGN) take(SIGTERM);
  if (outer_sigint.sa_handler == SIG_DFL) take(SIGINT);
}

StopSignals::~StopSignals() {
  std::unique_lock lock(mutex);
  if (--watchers > 0) return;
  release(SIGTERM);
  release(SIGINT);
  const int signal = noted_signal.exchange(0);
  const bool is_awaited = signal == SIGTERM && outer_sigterm.sa_handler != SIG_DFL;
  const bool was_answered = is_answered.exchange(false);
  lock.unlock();
  if (signal != 0 && (is_awaited || !was_answered)) raise(signal);
}

void StopSignals::note(int signal) { noted_signal = signal; }

int StopSignals::noted() { return noted_signal; }

void StopSignals::throw_if_noted() {
  if (noted_signal == 0) return;
  is_answered = true;
  throw Stopped(noted_signal);
}

void shield_worker() {
  std::signal(SIGINT, SIG_IGN);
  Action action{};
  action.sa_sigaction = [](int /*signal*/, siginfo_t* info, void* /*context*/) {
    if (info->si_pid == getppid()) _exit(0);  // As torch's own handler does.
  };
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace trainer
}  // namespace stoker
