// The options of one of MXNet's operators, whose parsed form no header describes.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "definition/options.h"

namespace mxop {

class StockOptions {
 public:
  explicit StockOptions(Attributes attributes) : attributes_(std::move(attributes)) {}

  // Each returns its second argument for an option that is not given, or is None.
  std::string String(const std::string& option, const std::string& otherwise = "") const;
  double Number(const std::string& option, double otherwise) const;
  bool Flag(const std::string& option, bool otherwise = false) const;
  std::vector<Index> Integers(const std::string& option, std::vector<Index> otherwise = {}) const;

  // All options, with `changes` added or in the place of those with the same names.
  Attributes OptionsWith(const Attributes& changes) const;

 private:
  Attributes attributes_;
};

}  // namespace mxop
