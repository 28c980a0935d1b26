#include "operator/matmul/product_op.h"

namespace mxop {
namespace {

struct Options {
  bool transa = false, transb = false, transout = false;
};

enum Inputs { kA, kB };

// Where the shared axis lies in an operand, counted from the end.
int SharedAxis(const Shape& shape, Inputs input, const Options& options) {
  if (shape.size() == 1) return -1;
  return (input == kA ? options.transa : !options.transb) ? -2 : -1;
}

// The size of a matrix operand's other axis.
Index OuterSize(const Shape& shape, Inputs input, const Options& options) {
  return shape.size() == 1 ? 1 : shape.end()[-3 - SharedAxis(shape, input, options)];
}

void InferShapes(Shapes& shapes, const Options& options) {
  for (const ShapeSlot& input : shapes.in) {
    if (!input.shape()) return;
    Require(!input.shape()->empty(), input.name(), " must have at least one axis, got ()");
  }
  Shape a = *shapes.in[kA].shape(), b = *shapes.in[kB].shape();
  Index &a_depth = a.end()[SharedAxis(a, kA, options)],
        &b_depth = b.end()[SharedAxis(b, kB, options)];
  if (a_depth != kUnknownSize && b_depth != kUnknownSize && a_depth != b_depth) {
    Fail("a and b must agree on the axis that is summed over, got ", a_depth, " in ", ToText(a),
         " and ", b_depth, " in ", ToText(b));
  }
  a_depth = b_depth = std::max(a_depth, b_depth);
  shapes.in[kA].Is(a);
  shapes.in[kB].Is(b);

  Shape out = BroadcastBatch(a, b);
  if (a.size() > 1) out.push_back(OuterSize(a, kA, options));
  if (b.size() > 1) out.push_back(OuterSize(b, kB, options));
  if (options.transout && a.size() > 1 && b.size() > 1) std::swap(out.back(), out.end()[-2]);
  out.empty() ? shapes.out[0].IsScalar() : shapes.out[0].Is(out);
}

void InferTypes(Types& types, const Options&) {
  TypeSlot &a = types.in[kA], &b = types.in[kB];
  for (const TypeSlot& input : types.in) input.IsOneOf(kFloatTypes);
  a.DefaultsTo(b.type());
  b.DefaultsTo(a.type());
  types.out[0].Is(a.type() == b.type() ? a.type() : DType::kFloat64);
}

// Gives any array in the shape of A, B or C its Matrices.
class Sides {
 public:
  Sides(const UntypedCall& call, const Options& options)
      : a_(call.in[kA].shape),
        b_(call.in[kB].shape),
        options_(options),
        rows_(OuterSize(a_, kA, options)),
        cols_(OuterSize(b_, kB, options)),
        depth_(a_.end()[SharedAxis(a_, kA, options)]) {}

  Matrices A(const Array& array) const {
    return {array.data, BatchOf(a_), rows_, depth_, options_.transa};
  }
  Matrices B(const Array& array) const {
    return {array.data, BatchOf(b_), depth_, cols_, options_.transb};
  }
  Matrices C(const Array& array) const {
    return {array.data, BroadcastBatch(a_, b_), rows_, cols_, options_.transout};
  }

 private:
  const Shape &a_, &b_;
  const Options& options_;
  Index rows_, cols_, depth_;
};

// The operands and their gradients in the type T. A float32 operand of a product in float64, and
// its gradient, get temporary twins.
template <class Xpu, class T>
struct Widened {
  explicit Widened(const Call<Xpu, T>& call) : in(call.in), in_grad(call.in_grad) {
    for (const Inputs input : {kA, kB}) {
      if (in[input].type == kDTypeOf<T>) continue;
      std::vector<Array*> twins{&in[input]};
      if (in_grad[input].request != Request::kSkip) twins.push_back(&in_grad[input]);
      MakeTemporary(call, twins);
      Copy(call, call.in[input], in[input]);
    }
  }

  std::vector<Array> in, in_grad;
};

const auto kForward = [](const auto& call, const Options& options) {
  const Sides sides(call, options);
  const Widened wide(call);
  Multiply(call, sides.A(wide.in[kA]), sides.B(wide.in[kB]), sides.C(call.out[0]),
           call.out[0].request);
};

const auto kBackward = [](const auto& call, const Options& options) {
  const Sides sides(call, options);
  const Widened wide(call);
  const Matrices a = sides.A(wide.in[kA]), b = sides.B(wide.in[kB]);
  const Matrices c_grad = sides.C(call.out_grad[0]);
  const Array &a_grad = wide.in_grad[kA], &b_grad = wide.in_grad[kB];
  const auto for_a = [&] {
    Multiply(call, c_grad, b.Transposed(), sides.A(a_grad), a_grad.request);
  };
  const auto for_b = [&] {
    Multiply(call, a.Transposed(), c_grad, sides.B(b_grad), b_grad.request);
  };
  // The larger operand is read again before its own gradient pushes it out of the cache.
  if (ElementCount(wide.in[kA].shape) > ElementCount(wide.in[kB].shape)) {
    for_b(), for_a();
  } else {
    for_a(), for_b();
  }
  for (const Inputs input : {kA, kB}) {
    if (wide.in[input].type != call.in[input].type)
      Copy(call, wide.in_grad[input], call.in_grad[input]);
  }
};

std::vector<Value> SecondOrder(Graph& g, const Options&) {
  const Value &c_grad = g.in[0], &a = g.in[1], &b = g.in[2];
  const Value h = g.OutGradLike(kA, a), j = g.OutGradLike(kB, b);
  const Value again = g.Apply("_backward_mxop_matmul", {c_grad, h, j}, g.attributes);
  return {g.Add(g.Apply("mxop_matmul", {h, b}, g.attributes),
                g.Apply("mxop_matmul", {a, j}, g.attributes)),
          Value{again.node, kA}, Value{again.node, kB}};
}

OperatorSpec Matmul() {
  return Operator<Options>("mxop_matmul", R"(The matrix product, as numpy.matmul gives it.

Batch axes broadcast, an operand with one axis is a vector, and float32 with float64 gives float64.)")
      .Input("a", "The left operand.")
      .Input("b", "The right operand.")
      .Outputs({"output"})
      .Option("transa", &Options::transa, "Swaps the last two axes of a, unless it is a vector.")
      .Option("transb", &Options::transb, "Swaps the last two axes of b, unless it is a vector.")
      .Option("transout", &Options::transout,
              "Swaps the last two axes of the result, unless an operand is a vector.")
      .Infer(InferShapes, InferTypes)
      .Forward(kForward)
      .Backward({OutGrad(0), In(kA), In(kB)}, {InGrad(kA), InGrad(kB)}, kBackward)
      .BackwardGradient(SecondOrder);
}
MXOP_REGISTER(Matmul);

}  // namespace
}  // namespace mxop
