// The first gradient of a root at zero, as in (g * g).sum().sqrt().
//
// The root's slope is infinite there and that of the squares is zero, which makes NaN. But if what
// stands under the root cannot be negative, zero is the minimum of the whole, and zero serves as
// its gradient, as it does for a norm. Any other root keeps its infinite slope and its graph.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>

#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

bool IsAmong(const std::string& op, std::initializer_list<const char*> operators) {
  return std::find(operators.begin(), operators.end(), op) != operators.end();
}

// The value before any casts, which AMP puts in front of most operators.
Value Uncast(Value value) {
  for (;;) {
    const Origin origin = OriginOf(value);
    if (origin.in.empty() || !IsAmong(origin.op, {"Cast", "amp_cast", "amp_multicast"})) break;
    value = origin.in.at(value.index);
  }
  return value;
}

double NumberOf(const Origin& origin, const std::string& option = "scalar") {
  return std::strtod(StockOptions(origin.attributes).String(option, "nan").c_str(), nullptr);
}

// Whether the call's results are never negative whatever its inputs, and may be zero.
bool MakesSquares(const Origin& origin) {
  const std::string& op = origin.op;
  if (IsAmong(op, {"elemwise_mul", "broadcast_mul", "_npi_multiply"}) && origin.in.size() == 2) {
    const Value a = Uncast(origin.in[0]), b = Uncast(origin.in[1]);
    return a.node == b.node && a.index == b.index;
  }
  if (IsAmong(op, {"_power_scalar", "_npi_power_scalar"})) {
    return NumberOf(origin) > 0 && std::fmod(NumberOf(origin), 2) == 0;
  }
  if (op == "_maximum_scalar") return NumberOf(origin) == 0;
  if (op == "clip") return NumberOf(origin, "a_min") == 0;
  if (op == "Activation") return StockOptions(origin.attributes).String("act_type") == "relu";
  return IsAmong(op, {"square", "_npi_square", "abs", "_npi_absolute", "relu", "_npx_relu", "norm",
                      "_npi_norm", "_npi_var", "_npi_std", "mxop_batch_l2_norm_squared"});
}

// Whether they are so if its inputs are. With a positive number added, they cannot be zero.
bool KeepsSquares(const Origin& origin) {
  const std::string& op = origin.op;
  if (IsAmong(op, {"_plus_scalar", "_npi_add_scalar"})) return NumberOf(origin) == 0;
  if (IsAmong(op, {"_mul_scalar", "_npi_multiply_scalar", "_div_scalar", "_npi_true_divide_scalar",
                   "_power_scalar", "_npi_power_scalar"})) {
    return NumberOf(origin) > 0;
  }
  return IsAmong(op, {"sum", "_np_sum", "mean", "_npi_mean", "max", "_np_max", "min", "_np_min",
                      "elemwise_add", "broadcast_add", "_npi_add", "add_n", "sqrt", "_npi_sqrt",
                      "Reshape", "_np_reshape", "Flatten", "expand_dims", "_copy"});
}

bool IsSumOfSquares(const Value& value) {
  std::vector<Value> open = {value};
  std::set<const void*> seen;
  while (!open.empty()) {
    const Value term = Uncast(open.back());
    open.pop_back();
    if (!seen.insert(term.node.get()).second) continue;
    const Origin origin = OriginOf(term);
    if (MakesSquares(origin)) continue;
    if (origin.in.empty() || !KeepsSquares(origin)) return false;
    open.insert(open.end(), origin.in.begin(), origin.in.end());
  }
  return true;
}

// The backward operators divide by their second input, or take a negative power of it.
Value ForRoot(Graph& g, const Value& divisor) {
  return IsSumOfSquares(g.in[0]) ? InfiniteAtZero(g, divisor) : divisor;
}

// x^0 has the slope 0 x^-1, which is NaN at zero too.
Value ForPower(Graph& g, const Value& x) {
  const double exponent = NumberOf(OriginOf(g.out[0]));
  if (exponent == 0) return InfiniteAtZero(g, x);
  return 0 < exponent && exponent < 1 ? ForRoot(g, x) : x;
}

}  // namespace

void GiveRootsAGradientAtZero() {
  for (const char* op : {"sqrt", "_npi_sqrt", "cbrt", "_npi_cbrt"}) {
    ChangeBackwardInput(op, 1, ForRoot);
  }
  for (const char* op : {"_power_scalar", "_npi_power_scalar"})
    ChangeBackwardInput(op, 1, ForPower);
}

}  // namespace mxop::second_order
