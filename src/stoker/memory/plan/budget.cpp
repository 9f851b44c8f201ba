#include "stoker/memory/plan/budget.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "stoker/core/text.h"
#include "stoker/hardware.h"
#include "stoker/kernels/job.h"

namespace stoker::memory {
namespace {

struct Amount {
  double number = NAN;
  bool is_percent = false;
};

/// A bare letter is binary, as it is to Docker and Slurm.
double bytes_in(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "bytes") return 1;
  const size_t power = std::string_view("kmgt").find(unit.front());
  unit.remove_prefix(1);
  const bool is_known = power != std::string_view::npos &&
                        (unit.empty() || unit == "b" || unit == "i" || unit == "ib");
  return is_known ? std::pow(unit == "b" ? 1000 : 1024, power + 1) : NAN;
}

Amount parse(const std::string& given) {
  std::string text = lower_case(given);
  std::erase_if(text, [](char c) { return c == ' ' || c == '\t' || c == '_'; });
  Amount amount;
  const char* const end = text.data() + text.size();
  const std::string_view unit(std::from_chars(text.data(), end, amount.number).ptr, end);
  amount.is_percent = unit == "%";
  if (!amount.is_percent) amount.number *= bytes_in(unit);
  return amount;
}

Amount read(std::string_view name, const OptionValue& value) {
  Amount amount;
  if (const auto* whole = std::get_if<int64_t>(&value)) amount.number = static_cast<double>(*whole);
  if (const auto* number = std::get_if<double>(&value)) amount.number = *number;
  if (const auto* text = std::get_if<std::string>(&value)) amount = parse(*text);
  // A fraction of a byte was most likely meant as a share of the whole.
  const bool is_sound = amount.is_percent ? amount.number > 0 && amount.number <= 100
                                          : amount.number > 1 && std::isfinite(amount.number);
  TORCH_CHECK_VALUE(is_sound, name,
                    " must be a number of bytes, a size such as '6GiB' or '500MB', or a share of "
                    "the device up to '100%', but got ",
                    to_text(value));
  return amount;
}

}  // namespace

void check_budget(std::string_view name, const OptionValue& value) {
  if (value != OptionValue()) read(name, value);
}

std::optional<int64_t> budget_bytes(std::string_view name, const OptionValue& value,
                                    c10::Device device, bool is_capped) {
  if (value == OptionValue()) return std::nullopt;
  const Amount amount = read(name, value);
  const auto whole = static_cast<double>(memory_of(device).total_bytes);
  return static_cast<int64_t>(amount.is_percent
                                  ? whole * amount.number / 100
                                  : std::min(amount.number, is_capped ? whole : 1e18));
}

std::string as_budget(int64_t bytes) {
  const bool is_small = bytes < int64_t{64} << 20;
  return c10::str(kernels::divide_up(bytes, int64_t{1} << (is_small ? 10 : 20)),
                  is_small ? "KiB" : "MiB");
}

}  // namespace stoker::memory
