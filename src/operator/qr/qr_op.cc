#include <limits>

#include "operator/qr/dependent_op.h"
#include "operator/qr/qr.h"

namespace mxop {
namespace {

enum class Mode { kReduced, kComplete, kR };

struct Options : SingularOptions {
  Mode mode = Mode::kReduced;
  bool positive = false;

  // Visible outputs must come first. Mode "r" hides Q, which the gradient still needs.
  int q() const { return mode == Mode::kR ? 1 : 0; }
  int r() const { return 1 - q(); }
};

void InferShapes(Shapes& shapes, const Options& options) {
  std::optional<Shape> batch;
  Dim m{"m"}, n{"n"}, k{"k"};
  InBothDirections([&] {
    shapes.in[0].Is(batch, {&m, &n});
    k.size = options.mode == Mode::kComplete ? m.size : std::min(m.size, n.size);  // Or unknown.
    shapes.out[options.q()].Is(batch, {&m, &k});
    shapes.out[options.r()].Is(batch, {&k, &n});
  });
}

const auto kForward = [](const auto& call, const Options& options) {
  Launch<QrForward>(call, [&](auto& job) {
    job.positive = options.positive;
    job.a = call.in[0];
    job.q = call.out[options.q()];
    job.r = call.out[options.r()];
  });
};

const auto kBackward = [](const auto& call, const Options& options) {
  const Shape& shape = call.in_grad[0].shape;
  if (call.in_grad[0].request == Request::kSkip) return;
  if (options.mode == Mode::kComplete && shape.end()[-2] > shape.back()) {
    Fail("a must have no more rows than columns for mode='complete' to have a gradient, got ",
         ToText(shape), " (the last columns of Q are not unique; use mode='reduced')");
  }
  const auto test = [&](const Array& spoiled) {
    RequireIndependent(call, options, "have independent leading columns to have a gradient", shape,
                       call.out[options.r()], spoiled);
  };
  if (options.check) test(Array());  // First, so that an error leaves the gradient's buffer alone.
  Launch<QrBackward>(call, [&](auto& job) {
    job.q_grad = call.out_grad[options.q()];
    job.r_grad = call.out_grad[options.r()];
    job.q = call.out[options.q()];
    job.r = call.out[options.r()];
    job.a_grad = call.in_grad[0];
  });
  if (!options.check) test(call.in_grad[0]);
};

Value Band(Graph& graph, const Value& like, Index lowest, Index highest) {
  return graph.Apply("_mxop_band_mask", {like},
                     {{"lowest", Text(lowest)}, {"highest", Text(highest)}});
}

// A graph is built before shapes are known, so this too is one formula for every shape. With the
// names of gradient.h, A' = Q R' + W Z^T, where W = Q' + Q S and S = low(K - K^T) - B. Below, x_bar
// is the gradient of x given the gradient h of A', and Z changes by -Z dR Z, as an inverse does.
std::vector<Value> SecondOrder(Graph& g, const Options& options) {
  constexpr Index kAll = std::numeric_limits<int>::max();
  const Value &q = g.in[2 + options.q()], &r = g.in[2 + options.r()], &h = g.out_grad[0];
  const Value upper = Band(g, r, 0, kAll), identity = Band(g, r, 0, 0);
  const Value &q_grad = g.in[options.q()], r_grad = g.Multiply(upper, g.in[options.r()]);

  const Value u = g.Product(r, Transposed(identity));
  const Value z = g.Product(Transposed(identity), g.Apply("mxop_inv", {u}, AlreadyTested()));
  const Value below = Band(g, u, -kAll, -1), above = Band(g, u, 1, kAll);
  const Value b = g.Product(Transposed(q), q_grad);
  const Value k = g.Add(b, g.Product(r, Transposed(r_grad)));
  const Value k_transposed =
      g.Add(g.Product(Transposed(q_grad), q), g.Product(r_grad, Transposed(r)));
  const Value s = g.Subtract(g.Multiply(below, g.Subtract(k, k_transposed)), b);
  const Value w = g.Add(q_grad, g.Product(q, s));

  const Value w_bar = g.Product(h, z), s_bar = g.Product(Transposed(q), w_bar);
  const Value k_bar =
      g.Subtract(g.Multiply(below, s_bar), g.Multiply(above, g.Product(Transposed(w_bar), q)));
  const Value b_bar = g.Subtract(k_bar, s_bar);
  std::vector<Value> bars(4);
  bars[options.q()] = g.Add(w_bar, g.Product(q, b_bar));
  bars[options.r()] =
      g.Multiply(upper, g.Add(g.Product(Transposed(q), h), g.Product(Transposed(k_bar), r)));
  bars[2 + options.q()] =
      g.Add(g.Add(g.Product(h, Transposed(r_grad)), g.Product(w_bar, Transposed(s))),
            g.Product(q_grad, Transposed(b_bar)));
  bars[2 + options.r()] = g.Subtract(g.Product(k_bar, r_grad),
                                     g.Product(g.Product(Transposed(w_bar), w), Transposed(z)));
  return bars;
}

OperatorSpec Qr() {
  Operator<Options> op("mxop_qr",
                       R"(The QR factorisation of each matrix, as numpy.linalg.qr gives it.

It has a gradient for tall, square and wide matrices, except with mode='complete' when m > n.
Only the backward pass tests for singular matrices: those whose leading columns are dependent.)");
  op.Input("a", "Matrices, of shape (..., m, n).")
      .Outputs({"output0", "output1"})
      .VisibleOutputs([](const Options& options) { return options.mode == Mode::kR ? 1 : 2; })
      .Choice("mode", &Options::mode, {"reduced", "complete", "r"},
              "Q and R with min(m, n) columns in Q, Q and R with m columns in Q, or R alone.")
      .Option("positive", &Options::positive, "Makes the diagonal of R non-negative.");
  return WithSingularOptions(op)
      .Infer(InferShapes, OneFloatType)
      .Forward(kForward)
      .Backward({OptionalOutGrad(0), OptionalOutGrad(1), Out(0), Out(1)}, {InGrad(0)}, kBackward)
      .BackwardGradient(SecondOrder);
}
MXOP_REGISTER(Qr);

struct BandOptions {
  Index lowest = 0, highest = 0;
};

// The constants of the second order, in a shape that only another array knows.
OperatorSpec BandMaskLike() {
  const auto infer_shapes = [](Shapes& shapes, const BandOptions&) {
    Dim m{"m"}, n{"n"};
    SameMatrices(shapes, m, n);
  };
  return Operator<BandOptions>("_mxop_band_mask", "Ones on a band of diagonals, zeros elsewhere.")
      .Input("like", "Gives the shape and the type.")
      .Outputs({"output"})
      .Option("lowest", &BandOptions::lowest, "The first diagonal. 0 is the main one.")
      .Option("highest", &BandOptions::highest, "The last diagonal.")
      .Infer(infer_shapes, OneFloatType)
      .Forward([](const auto& call, const BandOptions& options) {
        Launch<BandMask>(call, [&](auto& job) {
          job.lowest = options.lowest;
          job.highest = options.highest;
          job.mask = call.out[0];
        });
      })
      .WithoutGradient();
}
MXOP_REGISTER(BandMaskLike);

}  // namespace
}  // namespace mxop
