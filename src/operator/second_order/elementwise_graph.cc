// The second order of functions that act on each element alone.
#include <cmath>

#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

// dx = dy s(v), where the slope s is a function of the second input v, which is x or y. So dy gets
// h s(v), the same operator again, and v gets t s'(v) with t = h dy.
//
// `bend(t, v, options)` is that product. It starts from t, because in p log p a tiny t meets an s'
// that would overflow alone.
using Bend = Term (*)(const Term& t, const Term& v, const Backward&);

void Slope(const Names& operators, Bend bend) {
  for (const std::string& op : operators) GiveOutputsTheShapesOfOperands(op);
  AddRule(operators, [bend](const Backward& b) {
    return Terms{b.Again(b.h[0]), bend(b.h[0] * b.in[0], b.in[1], b)};
  });
}

using T = const Term&;
using B = const Backward&;

Term Straight(T, T, B) { return 0; }
Term BendOfSigmoid(T t, T y, B) { return t * (1 - 2 * y); }  // s = y (1 - y)
Term BendOfTanh(T t, T y, B) { return t * (-2 * y); }        // s = 1 - y^2
Term BendOfSoftsign(T t, T x, B) {                           // s = (1 + |x|)^-2
  return t * (-2 * Map("sign", x)) * Power(1 + Map("abs", x), -3);
}

// t p (p - 1) x^(p - 2). Where that would be zero times infinity, x is taken as 1: so for x^1, and
// for relu(x)^1.5 below zero.
Term BendOfPower(T t, T x, T p) {
  const Term factor = t * (p * (p - 1));
  return factor * Power(x + (p < 2) * (factor == 0) * (x == 0), p - 2);
}

void AddFunctionsOfOneArray() {
  Slope({"_backward_abs", "_backward_clip", "_backward_degrees", "_backward_hard_sigmoid",
         "_backward_maximum_scalar", "_backward_minimum_scalar", "_backward_mod_scalar",
         "_backward_radians", "_backward_relu", "_backward_sign"},
        Straight);
  Slope({"_backward_sigmoid"}, BendOfSigmoid);
  Slope({"_backward_tanh"}, BendOfTanh);
  Slope({"_backward_softsign"}, BendOfSoftsign);

  // Each line ends with s.
  // clang-format off
  Slope({"_backward_square"},     [](T t, T, B) { return t * 2; });                   // 2 x
  Slope({"_backward_reciprocal"}, [](T t, T x, B) { return t / x / x / x * 2; });     // -1 / x^2
  Slope({"_backward_sqrt"},       [](T t, T y, B) { return t / y / y / -2; });        // 1 / 2 y
  Slope({"_backward_cbrt"},       [](T t, T y, B) { return t / y / y / y / -1.5; });  // 1 / 3 y^2
  Slope({"_backward_log"},        [](T t, T x, B) { return -t / x / x; });            // 1 / x
  Slope({"_backward_log2"},       [](T t, T x, B) { return t / x / x / -M_LN2; });    // 1 / x ln 2
  Slope({"_backward_log10"},      [](T t, T x, B) { return t / x / x / -M_LN10; });   // 1 / x ln 10
  Slope({"_backward_log1p"},      [](T t, T x, B) { return -t * Power(1 + x, -2); }); // 1 / (1 + x)
  Slope({"_backward_expm1"},      [](T t, T x, B) { return t * Map("exp", x); });     // e^x
  Slope({"_backward_sin"},        [](T t, T x, B) { return -t * Map("sin", x); });    // cos x
  Slope({"_backward_cos"},        [](T t, T x, B) { return -t * Map("cos", x); });    // -sin x
  Slope({"_backward_tan"},        [](T t, T y, B) { return t * y * 2; });             // 1 + y^2
  Slope({"_backward_sinh"},       [](T t, T x, B) { return t * Map("sinh", x); });    // cosh x
  Slope({"_backward_cosh"},       [](T t, T x, B) { return t * Map("cosh", x); });    // sinh x
  // clang-format on

  // s = -x^(-1/n) / n x
  Slope({"_backward_rsqrt"}, [](T t, T x, B) { return t / x / x * Map("rsqrt", x) * 0.75; });
  Slope({"_backward_rcbrt"}, [](T t, T x, B) { return t / x / x * Map("rcbrt", x) / 2.25; });
  // s = +-(1 - x^2)^(-1/2), (x^2 + 1)^(-1/2) and (x^2 - 1)^(-1/2)
  Slope({"_backward_arcsin"}, [](T t, T x, B) { return t * x * Power(1 - x * x, -1.5); });
  Slope({"_backward_arccos"}, [](T t, T x, B) { return -t * x * Power(1 - x * x, -1.5); });
  Slope({"_backward_arcsinh"}, [](T t, T x, B) { return -t * x * Power(x * x + 1, -1.5); });
  Slope({"_backward_arccosh"}, [](T t, T x, B) { return -t * x * Power(x * x - 1, -1.5); });
  // s = 1 / (1 +- x^2)
  Slope({"_backward_arctan"}, [](T t, T x, B) { return t * x * Power(1 + x * x, -2) * -2; });
  Slope({"_backward_arctanh"}, [](T t, T x, B) { return t * x * Power(1 - x * x, -2) * 2; });
  // s = 2 exp(-x^2) / sqrt(pi)
  Slope({"_backward_erf"},
        [](T t, T x, B) { return t * x * Map("exp", -x * x) * -2 * M_2_SQRTPI; });

  // With a number c: x^c, c^x with s = y ln c, and c / x with s = -c / x^2.
  Slope({"_backward_power_scalar"},
        [](T t, T x, B b) { return BendOfPower(t, x, b.Number("scalar", 1)); });
  Slope({"_backward_rpower_scalar"},
        [](T t, T, B b) { return t * std::log(b.Number("scalar", 1)); });
  Slope({"_backward_rdiv_scalar"},
        [](T t, T x, B b) { return t / x / x / x * (2 * b.Number("scalar", 1)); });
  // s = c^2 x while that lies within +-1
  Slope({"_backward_smooth_l1"}, [](T t, T x, B b) {
    const double c = b.Number("scalar", 1);
    return t * (c * c) * (Map("abs", x) < 1 / (c * c));
  });
}

// y = f(a, b), with broadcasting. The inputs are dy, a and b, or dy alone, and they get
//     f_a h_a + f_b h_b,    dy (f_aa h_a + f_ab h_b),    dy (f_ab h_a + f_bb h_b).
struct Pair {
  Term dy, a, b, h_a, h_b;
};

Terms FitToPair(const Pair& p, Terms gradients) {
  gradients.resize(3);
  return {Fit(gradients[0], p.dy.shape()), Fit(gradients[1], p.a.shape()),
          Fit(gradients[2], p.b.shape())};
}

void OfPair(const Names& operators, Terms (*formulas)(const Pair&)) {
  AddRule(operators, [formulas](const Backward& b) {
    Terms in = b.in;
    in.resize(3);
    const Pair pair{in[0], in[1], in[2], b.h[0], b.h[1]};
    return FitToPair(pair, formulas(pair));
  });
}

Term Choose(T first_is_chosen, T first, T second) {
  return first_is_chosen * first + (1 - first_is_chosen) * second;
}

void AddFunctionsOfTwoArrays() {
  OfPair({"_backward_broadcast_add", "_backward_npi_broadcast_add"},
         [](const Pair& p) { return Terms{p.h_a + p.h_b}; });
  OfPair({"_backward_sub", "_backward_broadcast_sub", "_backward_npi_broadcast_sub"},
         [](const Pair& p) { return Terms{p.h_a - p.h_b}; });
  OfPair(
      {"_backward_mul", "_backward_broadcast_mul", "_backward_npi_broadcast_mul"},
      [](const Pair& p) { return Terms{p.h_a * p.b + p.a * p.h_b, p.dy * p.h_b, p.dy * p.h_a}; });
  // f_a = 1 / b and f_b = -a / b^2
  OfPair({"_backward_div", "_backward_broadcast_div", "_backward_npi_broadcast_div"},
         [](const Pair& p) {
           const Term from_b = p.h_b * (p.a / p.b), scale = p.dy / p.b;
           return Terms{(p.h_a - from_b) / p.b, -scale * p.h_b / p.b,
                        scale * (2 * from_b - p.h_a) / p.b};
         });
  // f_a = b a^(b - 1) and f_b = a^b ln a
  OfPair({"_backward_power", "_backward_broadcast_power", "_backward_npi_broadcast_power"},
         [](const Pair& p) {
           const Term log = Map("log", p.a), lower = Power(p.a, p.b - 1);
           const Term from_b = p.h_b * Power(p.a, p.b) * log, f_ab = lower * (1 + p.b * log);
           return Terms{p.h_a * p.b * lower + from_b,
                        BendOfPower(p.dy * p.h_a, p.a, p.b) + p.dy * p.h_b * f_ab,
                        p.dy * (p.h_a * f_ab + from_b * log)};
         });
  // In a tie, MXNet's gradient goes to a.
  OfPair({"_backward_maximum", "_backward_broadcast_maximum"},
         [](const Pair& p) { return Terms{Choose(p.b > p.a, p.h_b, p.h_a)}; });
  OfPair({"_backward_minimum", "_backward_broadcast_minimum"},
         [](const Pair& p) { return Terms{Choose(p.b < p.a, p.h_b, p.h_a)}; });
}

// The inputs are dy, y and, except for relu, x.
Terms OfActivation(const Backward& b) {
  const std::string kind = b.String("act_type");
  const Term &y = b.in[1], t = b.h[0] * b.in[0], again = b.Again(b.h[0], y);
  if (kind == "relu") return {again};
  if (kind == "sigmoid") return {again, BendOfSigmoid(t, y, b)};
  if (kind == "tanh") return {again, BendOfTanh(t, y, b)};
  if (kind == "softrelu") return {again, t * Map("exp", -y)};  // s = 1 - e^-y
  Require(kind == "softsign", "there is no second order with act_type=", kind);
  return {again, 0, BendOfSoftsign(t, b.in[2], b)};
}

// y = a if a > 0, and else a b. MXNet puts the last axis of the slopes b on the channels.
Terms OfPRelu(const Backward& b) {
  Shape slopes = b.in[2].shape();
  slopes.insert(slopes.end(), std::max<std::size_t>(b.in[1].shape().size(), 2) - 2, 1);
  const Pair p{b.in[0], b.in[1], Reshape(b.in[2], slopes), b.h[0], Reshape(b.h[1], slopes)};
  const Term leaks = p.a <= 0, leaking = p.dy * leaks;
  return FitToPair(
      p, {Choose(leaks, p.h_a * p.b + p.a * p.h_b, p.h_a), leaking * p.h_b, leaking * p.h_a});
}

// The inputs are dy, x and v = y / scale: see MendFirstGradients. s = scale (alpha + v) for v <= 0.
Terms OfSelu(const Backward& b) {
  constexpr double kAlpha = 1.6732632423543772;
  const Term &v = b.in[2], h = b.h[0] * kSeluScale, bends = v <= 0;
  return {h * Choose(bends, kAlpha + v, 1), 0, h * b.in[0] * bends};
}

// The inputs are dy, x and y.
Terms OfLeakyRelu(const Backward& b) {
  const std::string kind = b.String("act_type", "leaky");
  if (kind == "prelu") return OfPRelu(b);
  if (kind == "selu") return OfSelu(b);
  Require(kind == "leaky" || kind == "elu" || kind == "gelu",
          "a second order needs act_type leaky, prelu, elu, selu or gelu, got ", kind);
  const Term &x = b.in[1], &y = b.in[2], t = b.h[0] * b.in[0], again = b.Again(b.h[0], y);
  if (kind == "leaky") return {again};
  if (kind == "elu") return {again, 0, t * (y <= 0)};  // s = y + slope there, and else 1
  // s = Phi(x) + x phi(x), with the normal distribution and its density
  return {again, t * (2 - x * x) * Map("exp", x * x / -2) / std::sqrt(2 * M_PI)};
}

}  // namespace

void AddElementwiseRules() {
  AddFunctionsOfOneArray();
  AddFunctionsOfTwoArrays();
  AddRule({"_backward_Activation"}, OfActivation);
  AddRule({"_backward_LeakyReLU"}, OfLeakyRelu);
  // dx = dy times the mask, which is the second input.
  AddRule({"_backward_Dropout"}, [](B b) { return Terms{b.Again(b.h[0], b.in[1])}; });
  // MXNet's sum of eight gradients or more.
  AddRule({"_grad_add"}, [](B b) { return Terms{b.h[0], b.h[0]}; });
}

}  // namespace mxop::second_order
