#include "bridge/stock_options.h"

#include <algorithm>
#include <cctype>
#include <sstream>

namespace mxop {

std::string StockOptions::String(const std::string& option, const std::string& otherwise) const {
  for (const auto& [name, text] : attributes_) {
    if (name == option && text != "None") return text;
  }
  return otherwise;
}

double StockOptions::Number(const std::string& option, double otherwise) const {
  const std::string text = String(option);
  if (!text.empty()) ParseValue(option, text, {}, otherwise);
  return otherwise;
}

bool StockOptions::Flag(const std::string& option, bool otherwise) const {
  const std::string text = String(option);
  if (!text.empty()) ParseValue(option, text, {}, otherwise);
  return otherwise;
}

// MXNet has accepted the text already, as a number, a tuple or a list.
std::vector<Index> StockOptions::Integers(const std::string& option,
                                          std::vector<Index> otherwise) const {
  std::string text = String(option);
  std::replace_if(
      text.begin(), text.end(), [](char c) { return c != '-' && !std::isdigit(c); }, ' ');
  std::istringstream numbers(text);
  std::vector<Index> integers;
  for (Index integer = 0; numbers >> integer;) integers.push_back(integer);
  return integers.empty() ? otherwise : integers;
}

Attributes StockOptions::OptionsWith(const Attributes& changes) const {
  Attributes options = changes;
  for (const auto& option : attributes_) {
    const auto is_same = [&](const auto& change) { return change.first == option.first; };
    if (std::none_of(changes.begin(), changes.end(), is_same)) options.push_back(option);
  }
  return options;
}

}  // namespace mxop
