// Formulas that build graphs of MXNet's own operators, and so serve every device.
#pragma once

#include <string>
#include <vector>

#include "bridge/recorded_gradients.h"

namespace mxop::second_order {

// An array in a graph, or a number. A product with the number zero adds no node.
class Term {
 public:
  Term(double number = 0) : number_(number) {}
  Term(Graph& graph, Value value, ArrayInfo info)
      : graph_(&graph), value_(std::move(value)), info_(std::move(info)) {}

  bool is_number() const { return graph_ == nullptr; }
  bool is(double number) const { return is_number() && number_ == number; }
  double number() const { return number_; }

  // Only for an array.
  Graph& graph() const { return *graph_; }
  const Value& value() const { return value_; }
  const ArrayInfo& info() const { return info_; }
  const Shape& shape() const { return info_.shape; }

 private:
  double number_ = 0;
  Graph* graph_ = nullptr;
  Value value_;
  ArrayInfo info_{};
};

using Terms = std::vector<Term>;

// Any operator, on arrays as they are.
Term Apply(const std::string& op, const Terms& inputs, const Attributes& options, ArrayInfo result,
           const Value& forward = {});

Term Zeros(Graph& graph, const ArrayInfo& info);

// These broadcast, and compute in the widest of float32 and their arrays' types: the square of a
// gradient leaves float16's range too soon, and a CPU has few operators for bfloat16.
Term operator+(const Term& a, const Term& b);
Term operator-(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
Term operator/(const Term& a, const Term& b);
inline Term operator-(const Term& a) { return -1 * a; }
Term Power(const Term& a, const Term& b);
// One where it holds, and zero elsewhere.
Term operator>(const Term& a, const Term& b);
Term operator==(const Term& a, const Term& b);
inline Term operator<(const Term& a, const Term& b) { return b > a; }
inline Term operator<=(const Term& a, const Term& b) { return 1 - (a > b); }
// An elementwise function by MXNet's name, such as "exp".
Term Map(const std::string& function, const Term& x);

// Of two arrays of one type.
Term Concatenate(const Term& a, const Term& b, Index axis);

// These leave zero as it is.
Term Cast(const Term& x, DType type);
Term Reshape(const Term& x, const Shape& shape);
Term Slice(const Term& x, Index axis, Index begin, Index size);
// Sums over the axes that `shape` lacks or has as 1, and broadcasts along those that x does.
Term Fit(const Term& x, const Shape& shape);
// Over the axes that `shape` has as 1.
Term Mean(const Term& x, const Shape& shape);

// The shape with 1 at the given axes, or at all others. An axis may count from the end.
Shape Without(Shape shape, const std::vector<Index>& axes);
Shape WithOnly(const Shape& shape, const std::vector<Index>& axes);
Index FromStart(Index axis, const Shape& shape);

}  // namespace mxop::second_order
