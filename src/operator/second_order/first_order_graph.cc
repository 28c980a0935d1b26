// First gradients that MXNet 1.9 gets wrong without an error, and on which a second order would
// rest. They serve symbols too, so they know no shapes.
#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

using Values = std::vector<Value>;

// MXNet has its two backward operators the wrong way round, and where the array is broadcast both
// act as this one: it keeps dy where the condition holds.
Values OfWhere(Graph& g, const Value& is_chosen) {
  return {g.ZerosLike(g.in[0]),
          g.Apply("_backward_np_where_lscalar", {g.out_grad[0], is_chosen}, {}, g.out[0])};
}

// Below zero the slope is scale alpha + y, and MXNet computes scale (alpha + y).
Value WithoutSeluScale(Graph& g, const Value& y) {
  return StockOptions(g.attributes).String("act_type") == "selu" ? g.Scale(y, 1 / kSeluScale) : y;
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

// The variance's dy is dy / 2 y.
Values OfDeviation(Graph& g) {
  return OfVariance(g, g.Apply("elemwise_div", {g.out_grad[0], InfiniteAtZero(g, g.out[0])}));
}

// The zeros are right as long as no gradient arrives, which only the values can tell.
void RefuseGradient(const std::string& op, const std::string& function) {
  const std::string message =
      "MXNet has no gradient for " + function + ". If its result is meant as a constant, detach it";
  ReplaceGradient(op, [message](Graph& g) {
    Values gradients;
    for (const Value& x : g.in) gradients.push_back(g.ZerosLike(x));
    for (const Value& dy : g.out_grad) {
      if (Graph::IsZeros(dy)) continue;
      const Value is_zero = g.Apply("_npi_equal_scalar", {dy}, {{"scalar", "0"}});
      const Value passed = g.Apply("_npx_constraint_check", {is_zero}, {{"msg", message}});
      gradients[0] = g.Apply("_npi_where", {passed, gradients[0], gradients[0]});
    }
    return gradients;
  });
}

}  // namespace

void MendFirstGradients() {
  ReplaceGradient("_npi_where_rscalar", [](Graph& g) { return OfWhere(g, g.in[0]); });
  ReplaceGradient("_npi_where_lscalar",
                  [](Graph& g) { return OfWhere(g, g.Apply("_npi_logical_not", {g.in[0]})); });
  ChangeBackwardInput("LeakyReLU", 2, WithoutSeluScale);
  ReplaceGradient("_npi_rot90", OfRotation);
  for (const char* op : {"_np_atleast_1d", "_np_atleast_2d", "_np_atleast_3d"}) {
    ReplaceGradient(op, OfAtLeast);
  }
  ReplaceGradient("_npi_var", [](Graph& g) { return OfVariance(g, g.Scale(g.out_grad[0], 2)); });
  ReplaceGradient("_npi_std", OfDeviation);
  RefuseGradient("_npi_percentile", "np.percentile and np.quantile");
  RefuseGradient("_npi_pinv_scalar_rcond", "np.linalg.pinv");
  for (const std::string function : {"pinv", "eig", "eigh", "eigvals", "eigvalsh"}) {
    RefuseGradient("_npi_" + function, "np.linalg." + function);
  }
}

}  // namespace mxop::second_order
