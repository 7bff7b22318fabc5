#include "cpp/moe_config.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <type_traits>

namespace rtp_llm_mori {
namespace {

using Words = std::vector<std::string>;

// RTP-LLM's spellings.
const Words kTrue = {"yes", "true", "t", "1", "on"};
const Words kFalse = {"no", "false", "f", "0", "off"};
// These keep RTP-LLM's variables. The others' names are too common: EXECUTOR may well be another program's.
const Words kUnprefixed = {"use_mori_ep", "fake_balance_expert"};

Rule Any() { return {}; }
Rule Range(double lowest, double highest) { return {lowest, highest, {}}; }
Rule OneOf(Words choices) { return {0, 0, std::move(choices)}; }

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  std::ostringstream message;
  message.precision(12);
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

bool Contains(const Words& words, const std::string& word) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

std::string Join(const Words& words) {
  std::string joined;
  for (const auto& word : words) joined += (joined.empty() ? "" : ", ") + word;
  return joined;
}

std::string Recased(std::string text, int (*recase)(int)) {
  for (char& letter : text) letter = static_cast<char>(recase(static_cast<unsigned char>(letter)));
  return text;
}

// Environment files saved on Windows leave a carriage return on every value.
std::string Trimmed(std::string_view text) {
  const auto first = text.find_first_not_of(" \t\r\n");
  if (first == text.npos) return "";
  return std::string(text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1));
}

template <typename T>
T Checked(T value, const Rule& rule, std::string_view source) {
  if constexpr (std::is_same_v<T, std::string>) {
    if (rule.choices.empty()) return value;
    const auto word = Recased(value, std::tolower);
    if (!Contains(rule.choices, word)) Refuse(source, " is '", value, "'; choose one of ", Join(rule.choices));
    return word;
  } else if constexpr (!std::is_same_v<T, bool>) {
    if (!(value >= rule.lowest && value <= rule.highest)) {
      Refuse(source, " is ", value, "; it must be between ", rule.lowest, " and ", rule.highest);
    }
  }
  return value;
}

template <typename T>
T FromText(const std::string& text, std::string_view source) {
  if constexpr (std::is_same_v<T, std::string>) {
    return text;
  } else if constexpr (std::is_same_v<T, bool>) {
    const auto word = Recased(text, std::tolower);
    if (Contains(kTrue, word)) return true;
    if (Contains(kFalse, word)) return false;
    Refuse(source, " is '", text, "', which is not a boolean; use one of ", Join(kTrue), " or ", Join(kFalse));
  } else {
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());
    T number;
    if (stream >> number && stream.eof()) return number;
    Refuse(source, " is '", text, "', which is not ", std::is_integral_v<T> ? "a whole number" : "a number");
  }
}

}  // namespace

void MoeConfig::Validate() const {
  if (expert_num && moe_k > expert_num) {
    Refuse("moe_k is ", moe_k, "; it cannot exceed expert_num, ", expert_num);
  }
  if (expert_num % expert_group_num) {
    Refuse("expert_group_num is ", expert_group_num, "; it must divide expert_num, ", expert_num);
  }
}

Value Option::Get(const MoeConfig& config) const {
  return std::visit([&](auto member) { return Value(config.*member); }, field);
}

void Option::Set(MoeConfig& config, const Value& value) const {
  std::visit(
      [&](auto member) {
        using T = std::decay_t<decltype(config.*member)>;
        config.*member = Checked(std::get<T>(value), rule, name);
      },
      field);
}

Value Option::Parse(std::string_view text, std::string_view source) const {
  return std::visit(
      [&](auto like) { return Value(Checked(FromText<decltype(like)>(Trimmed(text), source), rule, source)); },
      Get(MoeConfig{}));
}

std::string Option::EnvironmentVariable() const {
  if (scope == kModel) return "";
  return (Contains(kUnprefixed, name) ? "" : "RTP_LLM_MORI_") + Recased(name, std::toupper);
}

const std::vector<Option>& Options() {
#define MOE_OPTION(type, name, initial, scope, rule, help) {#name, &MoeConfig::name, scope, rule, help},
  static const std::vector<Option> options = {MOE_OPTIONS(MOE_OPTION)};
#undef MOE_OPTION
  return options;
}

void ReadEnvironment(MoeConfig& config, const std::vector<std::string>& given) {
  for (const auto& option : Options()) {
    if (option.scope != kRuntime || Contains(given, option.name)) continue;
    const auto variable = option.EnvironmentVariable();
    if (const char* text = std::getenv(variable.c_str())) option.Set(config, option.Parse(text, variable));
  }
}

}  // namespace rtp_llm_mori
