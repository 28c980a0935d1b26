#include "operator/second_order/term.h"

#include <algorithm>

namespace mxop::second_order {
namespace {

// Operands of one type, which is float64 if either has it.
Term Widen(const Term& x, const Term& other = 0) {
  const auto is_double = [](const Term& term) {
    return !term.is_number() && term.info().type == DType::kFloat64;
  };
  return Cast(x, is_double(x) || is_double(other) ? DType::kFloat64 : DType::kFloat32);
}

Shape Padded(Shape shape, std::size_t axes) {
  shape.insert(shape.begin(), std::max(axes, shape.size()) - shape.size(), 1);
  return shape;
}

// MXNet's names for one operation.
struct Operation {
  const char *of_arrays, *with_number_right, *with_number_left;
};

Term Combine(const Operation& operation, const Term& a, const Term& b) {
  const Term x = Widen(a, b), y = Widen(b, a);
  if (y.is_number()) {
    return Apply(operation.with_number_right, {x}, {{"scalar", Text(y.number())}}, x.info());
  }
  if (x.is_number()) {
    return Apply(operation.with_number_left, {y}, {{"scalar", Text(x.number())}}, y.info());
  }
  Shape shape = Padded(x.shape(), y.shape().size());
  const Shape other = Padded(y.shape(), shape.size());
  for (std::size_t i = 0; i < shape.size(); ++i) shape[i] = shape[i] == 1 ? other[i] : shape[i];
  return Apply(operation.of_arrays, {x, y}, {}, {shape, x.info().type});
}

bool AreNumbers(const Term& a, const Term& b) { return a.is_number() && b.is_number(); }

}  // namespace

Term Apply(const std::string& op, const Terms& inputs, const Attributes& options, ArrayInfo result,
           const Value& forward) {
  std::vector<Value> values;
  for (const Term& input : inputs) {
    Require(!input.is_number(), op, " takes only arrays");
    values.push_back(input.value());
  }
  Graph& graph = inputs.at(0).graph();
  return {graph, graph.Apply(op, values, options, forward), std::move(result)};
}

Term Zeros(Graph& graph, const ArrayInfo& info) {
  const Attributes options = {{"shape", ToText(info.shape)}, {"dtype", Name(info.type)}};
  return {graph, graph.Apply("_npi_zeros", {}, options), info};
}

Term operator+(const Term& a, const Term& b) {
  if (AreNumbers(a, b)) return a.number() + b.number();
  if (a.is(0) || b.is(0)) return a.is(0) ? b : a;
  return Combine({"broadcast_add", "_plus_scalar", "_plus_scalar"}, a, b);
}

Term operator-(const Term& a, const Term& b) {
  if (b.is_number()) return a + -b.number();
  return Combine({"broadcast_sub", "_minus_scalar", "_rminus_scalar"}, a, b);
}

Term operator*(const Term& a, const Term& b) {
  if (AreNumbers(a, b)) return a.number() * b.number();
  if (a.is(0) || b.is(0)) return 0;
  if (a.is(1) || b.is(1)) return a.is(1) ? b : a;
  return Combine({"broadcast_mul", "_mul_scalar", "_mul_scalar"}, a, b);
}

Term operator/(const Term& a, const Term& b) {
  if (AreNumbers(a, b)) return a.number() / b.number();
  if (a.is(0) || b.is(1)) return a;
  return Combine({"broadcast_div", "_div_scalar", "_rdiv_scalar"}, a, b);
}

Term Power(const Term& a, const Term& b) {
  if (b.is(0) || b.is(1)) return b.is(0) ? 1 : a;
  return Combine({"broadcast_power", "_power_scalar", "_rpower_scalar"}, a, b);
}

Term operator>(const Term& a, const Term& b) {
  if (AreNumbers(a, b)) return a.number() > b.number();
  return Combine({"broadcast_greater", "_greater_scalar", "_lesser_scalar"}, a, b);
}

Term operator==(const Term& a, const Term& b) {
  if (AreNumbers(a, b)) return a.number() == b.number();
  return Combine({"broadcast_equal", "_equal_scalar", "_equal_scalar"}, a, b);
}

Term Map(const std::string& function, const Term& x) {
  const Term wide = Widen(x);
  return Apply(function, {wide}, {}, wide.info());
}

Term Cast(const Term& x, DType type) {
  if (x.is_number() || x.info().type == type) return x;
  // Only amp_cast knows bfloat16, and on a CPU it knows little else.
  const bool for_amp = type == DType::kBfloat16 || x.info().type == DType::kBfloat16;
  return Apply(for_amp ? "amp_cast" : "Cast", {x}, {{"dtype", Name(type)}}, {x.shape(), type});
}

// The operators of mx.np serve NDArrays too, and unlike the others take arrays without axes.
Term Reshape(const Term& x, const Shape& shape) {
  if (x.is_number() || x.shape() == shape) return x;
  return Apply("_np_reshape", {x}, {{"newshape", ToText(shape)}}, {shape, x.info().type});
}

Term Slice(const Term& x, Index axis, Index begin, Index size) {
  if (x.is_number()) return x;
  ArrayInfo info = x.info();
  info.shape[axis] = size;
  return Apply("slice_axis", {x},
               {{"axis", Text(axis)}, {"begin", Text(begin)}, {"end", Text(begin + size)}}, info);
}

Term Concatenate(const Term& a, const Term& b, Index axis) {
  ArrayInfo info = a.info();
  info.shape[axis] += b.shape()[axis];
  return Apply("_npi_concatenate", {a, b}, {{"num_args", "2"}, {"axis", Text(axis)}}, info);
}

Term Fit(const Term& x, const Shape& shape) {
  if (x.is_number() || x.shape() == shape) return x;
  const Shape wanted = Padded(shape, x.shape().size());
  Term result = Widen(Reshape(x, Padded(x.shape(), wanted.size())));
  Shape summed = result.shape(), axes;
  for (std::size_t i = 0; i < summed.size(); ++i) {
    if (wanted[i] == 1 && std::exchange(summed[i], 1) != 1) axes.push_back(i);
  }
  const DType type = result.info().type;
  if (!axes.empty()) {
    result = Apply("sum", {result}, {{"axis", ToText(axes)}, {"keepdims", "1"}}, {summed, type});
  }
  if (summed != wanted) {
    result = Apply("_npi_broadcast_to", {result}, {{"shape", ToText(wanted)}}, {wanted, type});
  }
  return Reshape(result, shape);
}

Term Mean(const Term& x, const Shape& shape) {
  if (x.is_number()) return x;
  return Fit(x, shape) / (static_cast<double>(ElementCount(x.shape())) / ElementCount(shape));
}

Index FromStart(Index axis, const Shape& shape) {
  return axis < 0 ? axis + static_cast<Index>(shape.size()) : axis;
}

Shape Without(Shape shape, const std::vector<Index>& axes) {
  for (const Index axis : axes) shape.at(FromStart(axis, shape)) = 1;
  return shape;
}

Shape WithOnly(const Shape& shape, const std::vector<Index>& axes) {
  Shape result(shape.size(), 1);
  for (const Index axis : axes) result.at(FromStart(axis, shape)) = shape[FromStart(axis, shape)];
  return result;
}

}  // namespace mxop::second_order
