#include "stoker/logging/progress_bar.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

namespace stoker::logging {
namespace {

constexpr std::chrono::milliseconds kRedrawEvery{200};
constexpr std::chrono::milliseconds kPlainLineEvery{10'000};
constexpr int kShortestBar = 8;
constexpr int kLongestBar = 30;
constexpr const char* kEraseLine = "\r\x1b[K";

std::string clock_text(double seconds) {
  const auto whole = std::llround(std::min(seconds, 1e9));
  std::ostringstream text;
  text << std::setfill('0');
  if (whole >= 3600) text << whole / 3600 << ':' << std::setw(2);
  text << whole / 60 % 60 << ':' << std::setw(2) << whole % 60;
  return text.str();
}

std::string throughput_text(double per_second) {
  std::ostringstream text;
  const bool in_thousands = per_second >= 10'000;
  text << std::fixed << std::setprecision(in_thousands || per_second < 100 ? 1 : 0)
       << per_second / (in_thousands ? 1000 : 1) << (in_thousands ? "k" : "") << " samples/s";
  return text.str();
}

}  // namespace

ProgressBar::ProgressBar(std::shared_ptr<Host> host)
    : host_(std::move(host)), columns_(host_->terminal_columns()) {}

bool ProgressBar::advance(double samples) {
  samples_ += samples;
  return !first_ || Clock::now() - shown_at_ >= (columns_ > 0 ? kRedrawEvery : kPlainLineEvery);
}

std::string ProgressBar::time_left(double fraction, Clock::time_point now) {
  if (!first_) first_.emplace(now, fraction);
  const double gained = fraction - first_->second;
  const std::chrono::duration<double> taken = now - first_->first;
  return gained > 0 ? "  " + clock_text(taken.count() * (1 - fraction) / gained) + " left" : "";
}

void ProgressBar::show(const Status& status) {
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> since = now - std::exchange(shown_at_, now);
  const double fraction = std::clamp(status.fraction.value_or(0), 0.0, 1.0);
  std::string line = status.place + "  " + text_of(status.values) + "  " +
                     throughput_text(std::exchange(samples_, 0) / since.count()) +
                     time_left(fraction, now);
  if (columns_ == 0) return host_->print(line);

  columns_ = std::max(host_->terminal_columns(), 2);  // The terminal may have been resized.
  const int room = std::min(columns_ - static_cast<int>(line.size()) - 4, kLongestBar);
  if (status.fraction && room >= kShortestBar) {
    const auto done = static_cast<int>(fraction * room);
    line = "[" + std::string(done, '#') + std::string(room - done, '.') + "] " + line;
  }
  host_->write(kEraseLine + line.substr(0, columns_ - 1));
  is_drawn_ = true;
}

void ProgressBar::say(const std::string& line) {
  clear();
  host_->print(line);
}

void ProgressBar::clear() {
  if (std::exchange(is_drawn_, false)) host_->write(kEraseLine);
}

std::string ProgressBar::text_of(const Metrics& values) {
  std::ostringstream text;
  for (const auto& [name, value] : values) {
    text << (text.tellp() > 0 ? "  " : "") << name << ' ' << std::setprecision(4) << value;
  }
  return text.str();
}

}  // namespace stoker::logging
