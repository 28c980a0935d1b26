// A rule is the gradient of one of MXNet's backward operators.
//
// For y = f(x) that operator makes dx = J(x)^T dy. With h the gradient of dx, a rule differentiates
//     <h, J(x)^T dy> = <dy, J(x) h>
// by each of the operator's inputs. So dy gets J h, the change of y in the direction h. Where the
// operator reads y in place of x, y gets a gradient, and f's own backward pass takes it on to x.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "operator/second_order/term.h"

namespace mxop::second_order {

// The options of one of MXNet's operators, whose parsed form no header describes.
class StockOptions {
 public:
  explicit StockOptions(const Attributes& attributes) : attributes_(attributes) {}

  // Each returns its second argument for an option that is not given, or is None.
  std::string String(const std::string& option, const std::string& otherwise = "") const;
  double Number(const std::string& option, double otherwise) const;
  bool Flag(const std::string& option, bool otherwise = false) const;
  std::vector<Index> Integers(const std::string& option, std::vector<Index> otherwise = {}) const;
  Attributes OptionsWith(const Attributes& changes) const { return Changed(attributes_, changes); }

 private:
  const Attributes& attributes_;
};

// The recorded call of a backward operator. It has the options of the forward one.
class Backward : public StockOptions {
 public:
  explicit Backward(RecordedCall& call);

  RecordedCall& call;
  Terms in;  // The first is dy.
  Terms h;   // One for each output: zero for a gradient that was not asked for, or not used.

  // The same operator with another dy, on the state and the shapes of the node that made `forward`.
  Term Again(const Term& dy, const Term& forward = 0) const;
};

// Returns the gradients of the first inputs; the others get zero. Each needs only as many elements
// as its input, whose shape and type it is then given.
using Rule = std::function<Terms(const Backward&)>;

using Names = std::vector<std::string>;
void AddRule(const Names& operators, const Rule& rule);
RecordedGradient ToGradient(const Rule& rule);

// The tables.
void MendFirstGradients();
void AddElementwiseRules();
void AddLinearRules();
void AddReductionRules();
void AddLayerRules();
void AddNormalizationRules();

}  // namespace mxop::second_order
