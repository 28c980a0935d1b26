// The second order of the normalisations.
#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

// y = gamma z + beta, with z = r (x - mean(x)) and r = (var(x) + eps)^(-1/2) over each group. z has
// the symmetric Jacobian
//     P v = r (v - mean(v) - z mean(z v)),
// and with u = gamma dy the backward operator gives P u, sum(dy z) and sum(dy). So
//     dy gets     gamma P h + h_gamma z + h_beta,
//     gamma gets  sum(dy P h),
//     x gets      P (h_gamma dy) - r (z mean(h P u) + mean(z u) P h + mean(z h) P u).
// In the last bracket, the first term is from r and the others from z in <h, P u>. With statistics
// that are given, P = r and the bracket is zero.
//
// The statistics are computed anew: MXNet drops any gradient that its own get.
struct Normalization {
  Term x, gamma;
  Shape shape;     // In which x is seen.
  Shape groups;    // That of the statistics.
  Shape channels;  // That of gamma.
  double eps = 0;
  Term given_mean = 0, given_variance = 0;
};

struct Gradients {
  Term dy, x, gamma;
};

Gradients Differentiate(const Backward& b, const Normalization& n) {
  const bool is_given = !n.given_mean.is(0);
  const auto mean = [&](const Term& v) { return is_given ? 0 : Mean(v, n.groups); };
  const Term x = Reshape(n.x, n.shape), dy = Reshape(b.in[0], n.shape),
             h = Reshape(b.h[0], n.shape);
  const Term gamma = Reshape(n.gamma, n.channels), h_beta = Reshape(b.h[2], n.channels);
  const Term h_gamma = gamma.is_number() ? 0 : Reshape(b.h[1], n.channels);

  const Term centred = x - (is_given ? Reshape(n.given_mean, n.groups) : mean(x));
  const Term variance = is_given ? Reshape(n.given_variance, n.groups) : mean(centred * centred);
  const Term r = Map("rsqrt", variance + n.eps), z = r * centred;
  const auto project = [&](const Term& v, const Term& along_z) {
    return r * (v - mean(v) - z * along_z);
  };
  const Term u = gamma * dy, from_gamma = h_gamma * dy, zu = mean(z * u), zh = mean(z * h);
  const Term pu = project(u, zu), ph = project(h, zh);
  return {Fit(gamma * ph + h_gamma * z + h_beta, n.shape),
          project(from_gamma, mean(z * from_gamma)) - r * (z * mean(h * pu) + zu * ph + zh * pu),
          gamma.is_number() ? 0 : Fit(dy * ph, n.channels)};
}

// The inputs are dy, two statistics, x, gamma, beta, and the moving mean and variance.
Terms OfBatchNorm(const Backward& b) {
  const Term& x = b.in[3];
  const Shape channels = WithOnly(x.shape(), b.Integers("axis", {1}));
  const bool is_given = b.Flag("use_global_stats") || RanInPrediction(b.in[1].value());
  // The backward operator is about to run again, on the way down from y. It must keep to the mode
  // of its first run, and on a CPU it is what moves the statistics, which this batch has done
  // already.
  AddOptions(b.in[1].value(), {{"momentum", "1"}, {"use_global_stats", Text(is_given)}});
  const Gradients of =
      Differentiate(b, {x, b.Flag("fix_gamma", true) ? 1 : b.in[4], x.shape(), channels, channels,
                        b.Number("eps", 1e-3), is_given ? b.in[6] : 0, is_given ? b.in[7] : 0});
  return {of.dy, 0, 0, of.x, of.gamma};
}

// The inputs are dy, two statistics, x and gamma.
Terms OfInstanceNorm(const Backward& b) {
  const Shape& shape = b.in[3].shape();
  const Gradients of = Differentiate(b, {b.in[3], b.in[4], shape, WithOnly(shape, {0, 1}),
                                         WithOnly(shape, {1}), b.Number("eps", 1e-3)});
  return {of.dy, 0, 0, of.x, of.gamma};
}

// The inputs of these two are dy, x, gamma and two statistics.
Terms OfLayerNorm(const Backward& b) {
  const Shape &shape = b.in[1].shape(), axis = b.Integers("axis", {-1});
  const Gradients of = Differentiate(b, {b.in[1], b.in[2], shape, Without(shape, axis),
                                         WithOnly(shape, axis), b.Number("eps", 1e-5)});
  return {of.dy, of.x, of.gamma};
}

Terms OfGroupNorm(const Backward& b) {
  const Index batch = b.in[1].shape()[0], groups = b.in[2].shape()[0];
  const Shape shape = {batch, groups, ElementCount(b.in[1].shape()) / (batch * groups)};
  const Gradients of = Differentiate(b, {b.in[1], b.in[2], shape, Without(shape, {2}),
                                         WithOnly(shape, {1}), b.Number("eps", 1e-5)});
  return {of.dy, of.x, of.gamma};
}

// The shape in which L2Normalization's norms broadcast.
Shape ShapeOfNorms(const Backward& b, const Shape& shape) {
  const std::string mode = b.String("mode", "instance");
  if (mode == "channel") return Without(shape, {1});
  return WithOnly(shape, mode == "spatial" ? Shape{0, 1} : Shape{0});
}

// y = x / n. The inputs are dy, y and n, and dx = (dy - y sum(y dy)) / n.
Terms OfL2Normalization(const Backward& b) {
  const Term &dy = b.in[0], &y = b.in[1];
  const Shape norms = ShapeOfNorms(b, y.shape());
  const Term n = Reshape(b.in[2], norms), h = b.h[0] / n;
  const Term yh = Fit(y * h, norms), ydy = Fit(y * dy, norms);
  return {h - y * yh, -(h * ydy + dy * yh), (yh * ydy - Fit(h * dy, norms)) / n};
}

// The forward operator's outputs are y and n, and MXNet drops n's gradient. dn/dx = y.
Terms OfL2Norms(const Backward& forward) {
  const Term y(forward.call, forward.call.out[0], forward.call.out_info[0]);
  return {y * Reshape(forward.h[1], ShapeOfNorms(forward, y.shape()))};
}

}  // namespace

void AddNormalizationRules() {
  NoteModes("BatchNorm");
  AddRule({"_backward_BatchNorm"}, OfBatchNorm);
  AddRule({"_backward_InstanceNorm"}, OfInstanceNorm);
  AddRule({"_backward_LayerNorm"}, OfLayerNorm);
  AddRule({"_backward_GroupNorm"}, OfGroupNorm);
  AddRule({"_backward_L2Normalization"}, OfL2Normalization);
  AmendGradient("L2Normalization", ToGradient(OfL2Norms));
}

}  // namespace mxop::second_order
