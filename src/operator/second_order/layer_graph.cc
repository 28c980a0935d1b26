// The second order of products, convolutions and pooling.
#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

bool HasChannelsLast(const Backward& b) { return b.String("layout", "NCHW").back() == 'C'; }

// y = f(a, b) + bias, with f linear in a and in b. The inputs are dy, a and b, and
//     <dy, J h> = <dy, f(h_a, b) + f(a, h_b) + h_bias>.
// That is linear in a and in b too, so one call of the backward operator at (h_a, h_b) gives both
// their gradients.
Terms OfBilinear(const Backward& b, const std::string& f, const Attributes& options) {
  const Term &dy = b.in[0], &h_a = b.h[0], &h_b = b.h[1];
  const auto product = [&](const Term& left, const Term& right) {
    return left.is(0) || right.is(0) ? 0 : Apply(f, {left, right}, options, dy.info());
  };
  const Terms operands = {dy, h_a.is(0) ? b.in[1] : h_a, h_b.is(0) ? b.in[2] : h_b};
  const Term of_a = Apply(b.call.op, operands, options, b.in[1].info());
  const Term of_b(b.call, {of_a.value().node, 1}, b.in[2].info());
  return {product(h_a, b.in[2]) + product(b.in[1], h_b), h_b.is(0) ? 0 : of_a,
          h_a.is(0) ? 0 : of_b};
}

void Bilinear(const std::string& backward, const std::string& f) {
  GiveOutputsTheShapesOfOperands(backward);
  AddRule({backward}, [f](const Backward& b) { return OfBilinear(b, f, b.call.attributes); });
}

void BilinearWithBias(const std::string& f) {
  GiveOutputsTheShapesOfOperands("_backward_" + f);
  AddRule({"_backward_" + f}, [f](const Backward& b) {
    Terms gradients = OfBilinear(b, f, b.OptionsWith({{"no_bias", "1"}}));
    const Shape& shape = b.in[0].shape();
    const Index channels = f == "FullyConnected" || HasChannelsLast(b) ? -1 : 1;
    const Term h_bias = b.h.size() > 2 ? Reshape(b.h[2], WithOnly(shape, {channels})) : 0;
    gradients[0] = Fit(gradients[0] + h_bias, shape);
    return gradients;
  });
}

// dy gets the element of h at which its window has its maximum. No operator tells where that is,
// and ties are common, so the backward operator is asked: with dy = 1 it marks those elements, and
// the sum of the marked h over a window is the answer. That needs windows which do not overlap. So
// where they do, it takes several rounds, each with every n-th window along each axis.
Term AtMaxima(const Backward& b) {
  const Term &dy = b.in[0], &y = b.in[(b.in.size() + 1) / 2];  // oneDNN adds a workspace to each.
  const std::vector<Index> kernel = b.Flag("global_pool") ? Shape{} : b.Integers("kernel");
  const std::vector<Index> stride = b.Integers("stride", Shape(kernel.size(), 1));
  Shape every(dy.shape().size(), 1);
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    const std::size_t axis = i + (HasChannelsLast(b) ? 1 : 2);
    every[axis] = std::min(CeilDiv(kernel[i], stride[i]), dy.shape()[axis]);
  }
  const auto constant = [](const Term& x) { return Apply("BlockGrad", {x}, {}, x.info()); };
  const Term zeros = Zeros(b.call, {dy.shape(), DType::kFloat32});
  Term gathered = 0;
  for (Index round = 0; round < ElementCount(every); ++round) {
    Shape first;
    Index rest = round;
    for (const Index step : every) first.push_back(std::exchange(rest, rest / step) % step);
    const Attributes slice = {{"scalar", "1"},
                              {"begin", ToText(first)},
                              {"end", ToText(dy.shape())},
                              {"step", ToText(every)}};
    const Term windows = constant(Apply("_slice_assign_scalar", {zeros}, slice, zeros.info()));
    const Term marked = constant(b.Again(Cast(windows, dy.info().type), y)) * b.h[0];
    const Term sums = Apply("Pooling", {marked}, b.OptionsWith({{"pool_type", "sum"}}),
                            {dy.shape(), marked.info().type});
    gathered = gathered + windows * sums;
  }
  return gathered;
}

Terms OfPooling(const Backward& b) {
  const std::string kind = b.String("pool_type", "max");
  if (kind == "max") return {AtMaxima(b)};
  Require(kind == "avg" || kind == "sum", "a second order needs pool_type max, avg or sum, got ",
          kind);
  return {Apply("Pooling", {b.h[0]}, b.call.attributes, b.in[0].info())};  // It is linear.
}

}  // namespace

void AddLayerRules() {
  Bilinear("_backward_dot", "dot");
  Bilinear("_backward_linalg_gemm2", "_linalg_gemm2");
  Bilinear("_backward_np_dot", "_np_dot");
  Bilinear("_backward_np_matmul", "_npi_matmul");
  Bilinear("_backward_npi_tensordot", "_npi_tensordot");
  Bilinear("_backward_npi_tensordot_int_axes", "_npi_tensordot_int_axes");
  BilinearWithBias("FullyConnected");
  BilinearWithBias("Convolution");
  BilinearWithBias("Deconvolution");
  AddRule({"_backward_Pooling"}, OfPooling);
}

}  // namespace mxop::second_order
