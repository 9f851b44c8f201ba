#include <algorithm>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <set>
#include <sstream>

#include "stoker/arguments.h"
#include "stoker/core/errors.h"
#include "stoker/core/option_formats.h"
#include "stoker/core/text.h"

namespace stoker {
namespace {

struct Flag {
  std::string spelling;  ///< Without the two hyphens.
  std::vector<std::string> words;
};

std::vector<Flag> flags_in(const std::vector<std::string>& words) {
  std::vector<Flag> flags;
  for (const std::string& word : words) {
    if (word == "-h") {
      flags.push_back({"help", {}});
    } else if (!word.starts_with("--")) {
      TORCH_CHECK_VALUE(!flags.empty(), "'", word, "' follows no flag; --help lists them");
      flags.back().words.push_back(word);
    } else if (const size_t equals = word.find('='); equals == std::string::npos) {
      flags.push_back({word.substr(2), {}});
    } else {
      flags.push_back({word.substr(2, equals - 2), {word.substr(equals + 1)}});
    }
  }
  return flags;
}

std::string flag_of(std::string path) {
  std::ranges::replace(path, '_', '-');
  return "--" + path;
}

/// Just enough of the file to tell if it is over the limit.
std::string config_text(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  TORCH_CHECK_VALUE(stream && !std::filesystem::is_directory(file),
                    "there is no such file, or it cannot be read");
  std::string text(kMaxConfigBytes + 1, 0);
  text.resize(stream.read(text.data(), std::ssize(text)).gcount());
  return text;
}

}  // namespace

/// The values read so far.
class ArgumentParser::Reading {
 public:
  explicit Reading(const ArgumentParser& parser) : parser_(parser) {}

  void read_file(const std::filesystem::path& file) {
    in_context(file.string(), [&] {
      std::set<std::string> seen;
      read_object(parse_config(config_text(file)), "", file.string(), seen);
    });
  }

  void read_flag(const Flag& flag) {
    const std::string place = "--" + flag.spelling;
    in_context(place, [&] {
      const std::string path = option_name(flag.spelling);
      if (const Option* negated = find_negated(path)) {
        TORCH_CHECK_VALUE(flag.words.empty(), "it takes no value, but got '", flag.words[0], "'");
        return set(*negated, false, place);
      }
      const Option& option = require(path);
      set(option, value_in(option, flag.words), place);
    });
  }

  void commit() const {
    std::vector<std::function<void()>> changes;
    for (size_t config = 0; config < parser_.configs_.size(); ++config) {
      OptionValues values;
      std::set<std::string> places;
      for (const auto& [option, given] : given_) {
        if (option->config != config) continue;
        values.emplace_back(option->name, given.value);
        places.insert(given.place);
      }
      changes.push_back(in_context(c10::Join(", ", places),
                                   [&] { return parser_.configs_[config].prepare(values); }));
    }
    for (const auto& change : changes) change();
  }

  const Option* find(std::string_view path) const {
    const auto found = std::ranges::find(parser_.options_, path, &Option::path);
    return found == parser_.options_.end() ? nullptr : &*found;
  }

 private:
  struct Given {
    OptionValue value;
    std::string place;
  };

  const Option& require(const std::string& path) const {
    if (const Option* option = find(path)) return *option;
    std::vector<std::string> paths;
    for (const Option& option : parser_.options_) {
      paths.insert(paths.end(), {option.path, option.path.substr(0, option.path.find('.'))});
    }
    const std::vector<std::string_view> known(paths.begin(), paths.end());
    TORCH_CHECK_TYPE(false, "unknown option '", path, "'; did you mean '",
                     nearest(path.substr(0, 100), known), "'?");
  }

  /// The option of "no_a.b" or "a.no_b", unless one is called just that.
  const Option* find_negated(const std::string& path) const {
    if (find(path)) return nullptr;
    for (const size_t start : {size_t{0}, path.rfind('.') + 1}) {
      if (path.compare(start, 3, "no_") != 0) continue;
      if (const Option* option = find(std::string(path).erase(start, 3))) return option;
    }
    return nullptr;
  }

  bool is_section(const std::string& path) const {
    return std::ranges::any_of(parser_.options_, [&](const Option& option) {
      return option.path.starts_with(path + ".");
    });
  }

  bool takes(const Option& option, const OptionValue& value) const {
    try {
      parser_.configs_[option.config].check_type(option.name, value);
      return true;
    } catch (const c10::TypeError&) {
      return false;
    }
  }

  /// The first reading of the words that the option's type allows.
  OptionValue value_in(const Option& option, const std::vector<std::string>& words) const {
    OptionValue value = option_from_words(words);
    if (takes(option, value)) return value;
    TORCH_CHECK_VALUE(!words.empty(), "it needs a value");
    if (words.size() > 1) return value;
    if (takes(option, words[0])) return words[0];
    if (const std::optional<bool> on = switch_from_text(words[0]); on && takes(option, *on)) {
      return *on;
    }
    return value;
  }

  void read_object(const Json& object, const std::string& prefix, const std::string& place,
                   std::set<std::string>& seen) {
    for (const auto& [key, value] : config_entries(object)) {
      const std::string path = prefix + option_name(key);
      TORCH_CHECK_VALUE(seen.insert(path).second, "'", path, "' is given twice; keep one");
      if (!is_section(path)) {
        const Option& option = require(path);
        in_context(path, [&, &json = value] { set(option, option_from_json(path, json), place); });
      } else if (!value.is_null()) {
        TORCH_CHECK_TYPE(value.as<Json::Object>(), "'", path, "' must be an object of options");
        read_object(value, path + ".", place, seen);
      }
    }
  }

  void set(const Option& option, const OptionValue& value, const std::string& place) {
    parser_.configs_[option.config].check_type(option.name, value);
    given_[&option] = {value, place};
  }

  const ArgumentParser& parser_;
  std::map<const Option*, Given> given_;
};

ArgumentParser& ArgumentParser::add_arguments(Arguments arguments, std::string_view section) {
  std::vector<Option> added;
  for (const auto& [name, initial] : arguments.defaults) {
    const std::string path = option_name(section.empty() ? name : c10::str(section, ".", name));
    TORCH_CHECK_VALUE(!Reading(*this).find(path) && path != "config" && path != "help", "the flag ",
                      flag_of(path), " is taken already; give its config a section");
    added.push_back({path, name, initial, configs_.size()});
  }
  options_.insert(options_.end(), added.begin(), added.end());
  configs_.push_back(std::move(arguments));
  return *this;
}

bool ArgumentParser::parse(int argc, const char* const* argv) const {
  return parse({argv + std::min(argc, 1), argv + argc});
}

bool ArgumentParser::parse(const std::vector<std::string>& words) const {
  const std::vector<Flag> flags = flags_in(words);
  if (std::ranges::count(flags, "help", &Flag::spelling) > 0) {
    std::cout << help();
    return false;
  }
  Reading reading(*this);
  for (const Flag& flag : flags) {
    if (flag.spelling != "config") continue;
    TORCH_CHECK_VALUE(!flag.words.empty(), "--config needs the name of a JSON file");
    for (const std::string& file : flag.words) reading.read_file(file);
  }
  for (const Flag& flag : flags) {
    if (flag.spelling != "config") reading.read_flag(flag);
  }
  reading.commit();
  return true;
}

void ArgumentParser::parse_json_file(const std::filesystem::path& file) const {
  Reading reading(*this);
  reading.read_file(file);
  reading.commit();
}

std::string ArgumentParser::help() const {
  std::ostringstream text;
  const auto line = [&](const std::string& flag, const std::string& remark) {
    text << "  " << std::left << std::setw(44) << flag << ' ' << remark << '\n';
  };
  text << "options:\n";
  line("--config FILE", "a JSON file of options, which flags override");
  for (const Option& option : options_) {
    const bool is_switch = std::holds_alternative<bool>(option.initial);
    line(is_switch ? flag_of("[no_]" + option.path) : flag_of(option.path) + " VALUE",
         "default: " + to_text(option.initial));
  }
  return text.str();
}

}  // namespace stoker
