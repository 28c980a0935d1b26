// An operator's options: how their text is parsed into a struct, checked and documented.
#pragma once

#include <any>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernel/error.h"
#include "kernel/types.h"

namespace mxop {

// Options as MXNet stores them: names and values, both as text.
using Attributes = std::vector<std::pair<std::string, std::string>>;

// The numbers that an option accepts. All of them are finite.
struct Bound {
  std::string rule;  // Such as " >= 0".
  std::function<bool(double)> accepts = [](double) { return true; };
  bool takes_flags = false;  // Whether an integer may be written True or False.
};
Bound CountOrFlag();
Bound AtLeast(double limit);
Bound Above(double limit);
Bound AboveAndAtMost(double limit, double highest);
Bound Between(double lowest, double highest);

// Each raises an error that names the option, the rule and the text.
void ParseValue(const std::string& name, const std::string& text, const Bound&, double& value);
void ParseValue(const std::string& name, const std::string& text, const Bound&, Index& value);
void ParseValue(const std::string& name, const std::string& text, const Bound&, bool& value);
void ParseValue(const std::string& name, const std::string& text, const Bound&,
                std::optional<Index>& value);
void ParseValue(const std::string& name, const std::string& text, const Bound&,
                std::optional<double>& value);
std::size_t ParseChoice(const std::string& name, const std::string& text,
                        const std::vector<std::string>& choices);

// The type and default as MXNet's generated docstrings show them.
std::string DescribeDefault(double value);
std::string DescribeDefault(Index value);
std::string DescribeDefault(bool value);
std::string DescribeDefault(const std::optional<Index>& value);
std::string DescribeDefault(const std::optional<double>& value);
std::string DescribeChoices(const std::vector<std::string>& choices, std::size_t initial);

struct OptionSpec {
  std::string name, type, doc;
  bool required;
  std::function<void(const std::string& text, std::any& options)> parse;
};

// Returns `defaults` with the attributes applied. Keys like `__this__` are MXNet's own.
std::any ParseOptions(const std::vector<OptionSpec>& specs, std::any defaults,
                      const Attributes& attributes);

}  // namespace mxop
