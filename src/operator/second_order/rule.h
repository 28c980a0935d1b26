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

#include "bridge/stock_options.h"
#include "operator/second_order/term.h"

namespace mxop::second_order {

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

// y, with infinity in the place of each zero. A slope such as x / y is then zero there.
Value InfiniteAtZero(Graph& graph, const Value& y);

constexpr double kSeluScale = 1.0507009873554805;

// The tables.
void MendFirstGradients();
void GiveRootsAGradientAtZero();
void AddElementwiseRules();
void AddLinearRules();
void AddReductionRules();
void AddLayerRules();
void AddNormalizationRules();

}  // namespace mxop::second_order
