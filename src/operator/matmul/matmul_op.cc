#include "host/operator.h"
#include "operator/matmul/matmul.h"

namespace mxop {
namespace {

struct Options {
  bool transa = false, transb = false, transout = false;
};

enum Inputs { kA, kB };

Shape BatchAxes(const Shape& shape) {
  return {shape.begin(), shape.end() - std::min<std::size_t>(shape.size(), 2)};
}

// Where the shared axis lies in an operand, counted from the end.
int SharedAxis(const Shape& shape, Inputs input, const Options& options) {
  if (shape.size() == 1) return -1;
  return (input == kA ? options.transa : !options.transb) ? -2 : -1;
}

// The size of a matrix operand's other axis.
Index OuterSize(const Shape& shape, Inputs input, const Options& options) {
  return shape.size() == 1 ? 1 : shape.end()[-3 - SharedAxis(shape, input, options)];
}

Shape BroadcastBatchAxes(const Shape& a, const Shape& b) {
  Shape batch = BatchAxes(a), other = BatchAxes(b);
  if (batch.size() < other.size()) std::swap(batch, other);
  other.insert(other.begin(), batch.size() - other.size(), 1);
  for (std::size_t axis = 0; axis < batch.size(); ++axis) {
    if (other[axis] == 1) continue;
    if (batch[axis] == 1 || batch[axis] == kUnknownSize) batch[axis] = other[axis];
    if (other[axis] != kUnknownSize && other[axis] != batch[axis]) {
      Fail("a and b must have batch axes that broadcast, got ", ToText(a), " and ", ToText(b));
    }
  }
  return batch;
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

  Shape out = BroadcastBatchAxes(a, b);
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

// An array as a batch of matrices, in the orientation in which it enters C = A B.
struct Side {
  Operand matrix;
  Shape batch;

  Side(const Array& array, Shape batch_axes, Index rows, Index cols, bool stored_transposed)
      : matrix{array.data,
               array.type,
               rows,
               cols,
               stored_transposed ? 1 : cols,
               stored_transposed ? rows : 1},
        batch(std::move(batch_axes)) {}

  Side Transposed() const {
    Side side = *this;
    side.matrix = matrix.Transposed();
    return side;
  }

  // The size and the stride of the batch axis that is `depth` from the last.
  Index Size(std::size_t depth) const { return depth < batch.size() ? batch.rbegin()[depth] : 1; }
  Index Stride(std::size_t depth) const {
    if (Size(depth) == 1) return 0;
    return matrix.rows * matrix.cols * ElementCount(Shape(batch.end() - depth, batch.end()));
  }
};

// Gives any array in the shape of A, B or C its Side.
class Sides {
 public:
  Sides(const UntypedCall& call, const Options& options)
      : a_(call.in[kA].shape),
        b_(call.in[kB].shape),
        options_(options),
        rows_(OuterSize(a_, kA, options)),
        cols_(OuterSize(b_, kB, options)),
        depth_(a_.end()[SharedAxis(a_, kA, options)]) {}

  Side A(const Array& array) const {
    return {array, BatchAxes(a_), rows_, depth_, options_.transa};
  }
  Side B(const Array& array) const {
    return {array, BatchAxes(b_), depth_, cols_, options_.transb};
  }
  Side C(const Array& array) const {
    return {array, BroadcastBatchAxes(a_, b_), rows_, cols_, options_.transout};
  }

 private:
  const Shape &a_, &b_;
  const Options& options_;
  Index rows_, cols_, depth_;
};

template <class Xpu, class T>
void Multiply(const Call<Xpu, T>& call, const Side& left, const Side& right, const Side& target,
              Request request) {
  const Index elements = ElementCount(target.batch) * target.matrix.rows * target.matrix.cols;
  if (request == Request::kSkip || elements == 0) return;
  ProductPlan plan{left.matrix, right.matrix, target.matrix, request == Request::kAdd, {}, {}};
  for (std::size_t depth = 0; depth < std::max(left.batch.size(), right.batch.size()); ++depth) {
    const Index size = left.Size(depth) == 1 ? right.Size(depth) : left.Size(depth);
    plan.AddAxis({size, {left.Stride(depth), right.Stride(depth), target.Stride(depth)}},
                 target.Size(depth) == 1);
  }
  Launch<BatchedProduct>(call, [&](auto& job) { job.plan = &plan; });
}

const auto kForward = [](const auto& call, const Options& options) {
  const Sides sides(call, options);
  Multiply(call, sides.A(call.in[kA]), sides.B(call.in[kB]), sides.C(call.out[0]),
           call.out[0].request);
};

const auto kBackward = [](const auto& call, const Options& options) {
  const Sides sides(call, options);
  const Side a = sides.A(call.in[kA]), b = sides.B(call.in[kB]), c_grad = sides.C(call.out_grad[0]);
  Multiply(call, c_grad, b.Transposed(), sides.A(call.in_grad[kA]), call.in_grad[kA].request);
  Multiply(call, a.Transposed(), c_grad, sides.B(call.in_grad[kB]), call.in_grad[kB].request);
};

std::vector<Value> SecondOrder(Graph& g, const Options&) {
  const Value &c_grad = g.in[0], &a = g.in[1], &b = g.in[2];
  // Zeros for an unused gradient learn their shape and type from this difference.
  const Value h = g.Subtract(g.out_grad[kA], g.ZerosLike(a));
  const Value j = g.Subtract(g.out_grad[kB], g.ZerosLike(b));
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
