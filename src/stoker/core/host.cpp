#include "stoker/core/host.h"

#include <c10/util/env.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>

#include "stoker/core/state.h"

namespace stoker {

void Host::backward(const at::Tensor& loss, const at::Tensor& gradient, bool retain_graph) {
  loss.backward(gradient, retain_graph);
}

void Host::write(const std::string& text) { std::cout << text << std::flush; }

int Host::terminal_columns() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || c10::utils::get_env("TERM") == "dumb")
    return 0;
  return size.ws_col > 0 ? size.ws_col : 80;
}

State Host::random_state() { return {}; }

}  // namespace stoker
