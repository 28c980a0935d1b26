// First gradients that MXNet 1.9 gets wrong without an error, and on which a second order would
// rest. They serve symbols too, so they know no shapes.
#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

using Values = std::vector<Value>;

// MXNet has its two backward operators the wrong way round.
void MendWhere(const std::string& op, const std::string& backward) {
  ReplaceGradient(op, [backward](Graph& g) {
    return Values{g.ZerosLike(g.in[0]), g.Apply(backward, {g.out_grad[0], g.in[0]}, {}, g.out[0])};
  });
}

// MXNet turns the gradient on, instead of back.
Values OfRotation(Graph& g) {
  const StockOptions options(g.attributes);
  return {g.Apply("_npi_rot90", g.out_grad,
                  options.OptionsWith({{"k", Text(-options.Integers("k", {1})[0])}}))};
}

// MXNet's gradients of the rest are zero.

// reshape_like refuses an array without axes, so each gets one more.
Value ReshapeLike(Graph& g, const Value& x, const Value& like) {
  const Attributes first = {{"axis", "0"}};
  const Values padded = {g.Apply("expand_dims", {x}, first), g.Apply("expand_dims", {like}, first)};
  return g.Apply("_np_sum", {g.Apply("reshape_like", padded)}, first);
}

Values OfAtLeast(Graph& g) {
  Values gradients;
  for (std::size_t i = 0; i < g.in.size(); ++i) {
    const Value &dy = g.out_grad[i], &x = g.in[i];
    gradients.push_back(Graph::IsZeros(dy) ? g.ZerosLike(x) : ReshapeLike(g, dy, x));
  }
  return gradients;
}

// dx = 2 dy (x - mean(x)) / (n - ddof), from `twice_dy`.
Values OfVariance(Graph& g, const Value& twice_dy) {
  const StockOptions options(g.attributes);
  const Attributes axes = {{"axis", options.String("axis", "None")}, {"keepdims", "1"}};
  const Value mean = g.Apply("_npi_mean", g.in, axes);
  const Value count = g.Apply("_np_sum", {g.Apply("ones_like", g.in)}, axes);
  const Value divisor =
      g.Apply("_minus_scalar", {count}, {{"scalar", options.String("ddof", "0")}});
  const Value factor = g.Apply("elemwise_div", {ReshapeLike(g, twice_dy, mean), divisor});
  return {g.Apply("_npi_multiply", {g.Apply("_npi_subtract", {g.in[0], mean}), factor})};
}

// The variance's dy is dy / 2 y. Where y is zero so is x - mean(x), and any divisor will do.
Values OfDeviation(Graph& g) {
  const Value& y = g.out[0];
  const Value divisor = g.Add(y, g.Apply("_equal_scalar", {y}, {{"scalar", "0"}}));
  return OfVariance(g, g.Apply("elemwise_div", {g.out_grad[0], divisor}));
}

}  // namespace

void MendFirstGradients() {
  MendWhere("_npi_where_lscalar", "_backward_np_where_rscalar");
  MendWhere("_npi_where_rscalar", "_backward_np_where_lscalar");
  ReplaceGradient("_npi_rot90", OfRotation);
  for (const char* op : {"_np_atleast_1d", "_np_atleast_2d", "_np_atleast_3d"}) {
    ReplaceGradient(op, OfAtLeast);
  }
  ReplaceGradient("_npi_var", [](Graph& g) { return OfVariance(g, g.Scale(g.out_grad[0], 2)); });
  ReplaceGradient("_npi_std", OfDeviation);
}

}  // namespace mxop::second_order
