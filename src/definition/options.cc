#include "definition/options.h"

#include <algorithm>
#include <locale>
#include <sstream>

namespace mxop {
namespace {

// Streams refuse "nan", "inf" and numbers out of range.
template <class Number>
void ParseNumber(const std::string& name, const std::string& text, const char* kind,
                 const Bound& bound, Number& value) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  const bool whole_text =
      stream >> value && stream.peek() == std::istringstream::traits_type::eof();
  Require(whole_text && bound.accepts(static_cast<double>(value)), name, " must be ", kind,
          bound.rule, ", got ", text);
}

std::string QuotedList(const std::vector<std::string>& items) {
  std::string list;
  for (const std::string& item : items) list += (list.empty() ? "'" : ", '") + item + "'";
  return list;
}

bool IsHostKey(const std::string& key) {
  return key.size() > 4 && key.compare(0, 2, "__") == 0 &&
         key.compare(key.size() - 2, 2, "__") == 0;
}

}  // namespace

Bound AtLeast(double limit) {
  return {Text(" >= ", limit), [limit](double value) { return value >= limit; }};
}

Bound CountOrFlag() {
  Bound bound = AtLeast(0);
  bound.takes_flags = true;
  return bound;
}

Bound Above(double limit) {
  return {Text(" > ", limit), [limit](double value) { return value > limit; }};
}

Bound AboveAndAtMost(double limit, double highest) {
  return {Text(" in (", limit, ", ", highest, "]"),
          [=](double value) { return value > limit && value <= highest; }};
}

Bound Between(double lowest, double highest) {
  return {Text(" in [", lowest, ", ", highest, "]"),
          [=](double value) { return value >= lowest && value <= highest; }};
}

void ParseValue(const std::string& name, const std::string& text, const Bound& bound,
                double& value) {
  ParseNumber(name, text, "a finite number", bound, value);
}

void ParseValue(const std::string& name, const std::string& text, const Bound& bound,
                Index& value) {
  if (bound.takes_flags && (text == "True" || text == "False")) {
    value = text == "True";
  } else {
    ParseNumber(name, text, "an integer", bound, value);
  }
}

void ParseValue(const std::string& name, const std::string& text, const Bound&, bool& value) {
  value = text == "True" || text == "true" || text == "1";
  Require(value || text == "False" || text == "false" || text == "0", name,
          " must be True or False, got ", text);
}

void ParseValue(const std::string& name, const std::string& text, const Bound& bound,
                std::optional<Index>& value) {
  value.reset();
  if (text != "None") ParseNumber(name, text, "None or an integer", bound, value.emplace());
}

void ParseValue(const std::string& name, const std::string& text, const Bound& bound,
                std::optional<double>& value) {
  value.reset();
  if (text != "None") ParseNumber(name, text, "None or a finite number", bound, value.emplace());
}

std::size_t ParseChoice(const std::string& name, const std::string& text,
                        const std::vector<std::string>& choices) {
  const auto found = std::find(choices.begin(), choices.end(), text);
  if (found == choices.end()) {
    Fail(name, " must be one of ", QuotedList(choices), ", got '", text, "'");
  }
  return found - choices.begin();
}

std::string DescribeDefault(double value) { return Text("float, optional, default=", value); }

std::string DescribeDefault(Index value) { return Text("int, optional, default=", value); }

std::string DescribeDefault(bool value) {
  return Text("boolean, optional, default=", value ? "True" : "False");
}

std::string DescribeDefault(const std::optional<Index>& value) {
  return Text("int or None, optional, default=", value ? Text(*value) : "None");
}

std::string DescribeDefault(const std::optional<double>& value) {
  return Text("float or None, optional, default=", value ? Text(*value) : "None");
}

std::string DescribeChoices(const std::vector<std::string>& choices, std::size_t initial) {
  return Text("{", QuotedList(choices), "}, optional, default='", choices.at(initial), "'");
}

std::any ParseOptions(const std::vector<OptionSpec>& specs, std::any defaults,
                      const Attributes& attributes) {
  for (const auto& attribute : attributes) {
    const auto matches = [&](const OptionSpec& spec) { return spec.name == attribute.first; };
    const auto spec = std::find_if(specs.begin(), specs.end(), matches);
    if (spec != specs.end()) {
      spec->parse(attribute.second, defaults);
    } else if (!IsHostKey(attribute.first)) {
      std::vector<std::string> names;
      for (const OptionSpec& known : specs) names.push_back(known.name);
      Fail("an option must be one of [", QuotedList(names), "], got '", attribute.first, "'");
    }
  }
  for (const OptionSpec& spec : specs) {
    const auto matches = [&](const auto& attribute) { return attribute.first == spec.name; };
    Require(!spec.required || std::any_of(attributes.begin(), attributes.end(), matches), spec.name,
            " must be given, got no value");
  }
  return defaults;
}

}  // namespace mxop
