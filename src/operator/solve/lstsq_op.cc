#include "operator/qr/dependent_op.h"
#include "operator/solve/system_op.h"

namespace mxop {
namespace {

using Options = SingularOptions;

void InferShapes(Shapes& shapes, const Options&) {
  Dim m{"m"}, n{"n"};
  const auto known = InferSystem(shapes, m, n);
  if (!known) return;
  const Index shorter = std::min(m.size, n.size);  // Or unknown.
  const Index longer = shorter == kUnknownSize ? kUnknownSize : std::max(m.size, n.size);
  shapes.out[kFirstFactor].Is(WithMatrix(known->first, longer, shorter));
  shapes.out[kSecondFactor].Is(WithMatrix(known->first, shorter, shorter));
  shapes.out[kU].Is(known->second);
  if (shapes.in.size() > kC) {  // Nothing is broadcast but A.
    shapes.in[kB].Is(known->second);
    shapes.in[kC].IsSameAs(shapes.out[kX]);
  }
}

template <class Xpu, class T>
void RunForward(const Call<Xpu, T>& call, const Options& options) {
  const Shape& shape = call.in[kA].shape;
  const Index m = shape.end()[-2], n = shape.back();
  Systems systems(call, Factors::kQr);
  if (call.in.size() > kC) {
    systems.Keep({kX, kFirstFactor, kSecondFactor, kU});
  } else {
    systems.Keep({kFirstFactor, kSecondFactor});
  }
  Launch<QrForward>(call, [&](auto& job) {
    job.transposed = m < n;
    job.a = call.in[kA];
    job.q = systems.out[kFirstFactor];
    job.r = systems.out[kSecondFactor];
  });
  const Array& r = systems.out[kSecondFactor];
  RequireIndependent(call, options, m < n ? "have independent rows" : "have independent columns",
                     shape, r, r);
  systems.Forward();
}

const auto kForward = [](const auto& call, const Options& options) { RunForward(call, options); };

const auto kBackward = [](const auto& call, const Options&) {
  Systems(call, Factors::kQr).Backward();
};

// See solve.h. The backward pass reads X', U', A, B, X, Q, R and U.
std::vector<Value> SecondOrder(Graph& g, const Options&) {
  const Value &u_grad = g.in[1], &a = g.in[2], &b = g.in[3];
  const Value &q = g.in[5], &r = g.in[6], &u = g.in[7];
  const Value x_grad = AsColumns(g, g.in[0], b), x = AsColumns(g, g.in[4], b);
  const Value minus_h = g.Scale(g.OutGradLike(kA, a), -1),
              j = AsColumns(g, g.OutGradLike(kB, b), b);
  const auto solve = [&](const Value& for_u, const Value& for_x) {
    const Value v = g.Apply("_mxop_lstsq_with_c", {a, for_u, for_x}, AlreadyTested());
    return std::pair{Value{v.node, kU}, v};
  };
  const auto [p, v] = solve(u_grad, x_grad);
  const Value v_bar = g.Product(Transposed(minus_h), u);
  const auto [p2, v2] = solve(g.Add(j, g.Product(minus_h, x)),
                              g.out_grad.size() > kC ? g.Add(g.OutGradLike(kC, x), v_bar) : v_bar);
  return {ShapedLike(g, v2, g.in[0]),
          p2,
          g.Apply("_backward_mxop_lstsq", {x_grad, u_grad, a, u, v2, q, r, p2}),
          g.ZerosLike(b),
          ShapedLike(g, g.Product(Transposed(minus_h), p), g.in[4]),
          g.ZerosLike(q),
          g.ZerosLike(r),
          g.Product(minus_h, v)};
}

// After the inputs.
OperatorSpec Finish(Operator<Options>& op, std::vector<Role> gradients) {
  return WithSingularOptions(op)
      .Outputs({"output", "q", "r", "u"})
      .Infer(InferShapes, OneFloatType)
      .Forward(kForward)
      .Backward({OutGrad(kX), OptionalOutGrad(kU), In(kA), In(kB), Out(kX), Out(kFirstFactor),
                 Out(kSecondFactor), Out(kU)},
                std::move(gradients), kBackward)
      .BackwardGradient(SecondOrder);
}

OperatorSpec Lstsq() {
  Operator<Options> op("mxop_lstsq", R"(The x that brings a x nearest to b, by QR.

For a wide a it is the shortest solution. Batch axes broadcast, and a b with one axis is a vector.)");
  op.Input("a", "Matrices of full rank, of shape (..., m, n).")
      .Input("b", "The right sides, of shape (..., m, k) or (m,).");
  return Finish(op, {InGrad(kA), InGrad(kB)});
}
MXOP_REGISTER(Lstsq);

// The second order is made of this, and so is its own.
OperatorSpec LstsqWithC() {
  Operator<Options> op("_mxop_lstsq_with_c",
                       "mxop_lstsq with a right side for its second equation.");
  op.Input("a", "Matrices of full rank, of shape (..., m, n).")
      .Input("b", "Of shape (..., m, k), with all batch axes.")
      .Input("c", "Of the output's shape.");
  return Finish(op, {InGrad(kA), InGrad(kB), InGrad(kC)});
}
MXOP_REGISTER(LstsqWithC);

}  // namespace
}  // namespace mxop
