// What the operators of solve and lstsq share: shapes, and both passes once A is factorised. The
// names are those of solve.h.
#pragma once

#include "operator/matmul/product_op.h"
#include "operator/qr/qr.h"
#include "operator/solve/solve.h"

namespace mxop {

enum SystemInputs { kA, kB, kC };
// Only X is visible. `solve` has no U.
enum SystemOutputs { kX, kFirstFactor, kSecondFactor, kU };

// The rule for A, B and X. Returns A's batch axes, and B's shape as a batch of matrices along the
// axes of both, if they are known.
inline std::optional<std::pair<Shape, Shape>> InferSystem(Shapes& shapes, Dim& m, Dim& n) {
  std::optional<Shape> a_batch, b_batch;
  ShapeSlot &a = shapes.in[kA], &b = shapes.in[kB];
  const bool is_vector = b.shape() && b.shape()->size() == 1;
  Dim k{"k"};
  InBothDirections([&] {
    a.Is(a_batch, {&m, &n});
    is_vector ? b.Is({&m}) : b.Is(b_batch, {&m, &k});
  });
  if (!a.shape() || !b.shape()) return std::nullopt;
  Shape x = BroadcastBatch(*a.shape(), *b.shape()), columns = x;
  columns.insert(columns.end(), {m.size, is_vector ? 1 : k.size});
  x.push_back(n.size);
  if (!is_vector) x.push_back(k.size);
  shapes.out[kX].Is(x);
  return std::pair{*a_batch, columns};
}

inline Shape WithMatrix(Shape batch, Index rows, Index cols) {
  batch.insert(batch.end(), {rows, cols});
  return batch;
}

// One pass's view of its systems.
template <class Xpu, class T>
class Systems {
 public:
  Systems(const Call<Xpu, T>& call, Factors factors)
      : call_(call),
        factors_(factors),
        a_(Matrices::Of(call.in[kA])),
        b_batch_(BatchOf(call.in[kB].shape)),
        batch_(BroadcastBatch(call.in[kA].shape, call.in[kB].shape)),
        k_(call.in[kB].shape.size() == 1 ? 1 : call.in[kB].shape.back()),
        out(call.out) {}

  // Has these outputs computed even if MXNet skips them. It does so without a backward pass to
  // come, but also within a gradient that a later pass differentiates, and that pass reads them.
  void Keep(std::initializer_list<SystemOutputs> outputs) {
    std::vector<Array*> without_memory;
    for (const SystemOutputs output : outputs) {
      if (out[output].request != Request::kSkip) continue;
      out[output].request = Request::kWrite;
      if (out[output].data == nullptr) without_memory.push_back(&out[output]);
    }
    MakeTemporary(call_, without_memory);
  }

  void Forward() const {
    const Array c = call_.in.size() > kC ? call_.in[kC] : Array();
    Solve(b_batch_, call_.in[kB], c, factors_ == Factors::kQr ? out[kU] : Array(), out[kX]);
  }

  void Backward() const {
    const bool with_u = factors_ == Factors::kQr;
    const Array &a_grad = call_.in_grad[kA], &b_grad = call_.in_grad[kB];
    const Array c_grad = call_.in.size() > kC ? call_.in_grad[kC] : Array();
    const bool needs_v =
        with_u && (a_grad.request != Request::kSkip || c_grad.request != Request::kSkip);
    const bool p_is_b_grad =
        b_grad.request == Request::kWrite && ElementCount(b_batch_) == ElementCount(batch_);
    Array p = b_grad.Reshaped(WithMatrix(batch_, a_.rows, k_));
    Array v{nullptr, WithMatrix(batch_, a_.cols, k_)}, ones{nullptr, WithMatrix(batch_, 1, 1)};
    std::vector<Array*> temporary;
    if (!p_is_b_grad) temporary.insert(temporary.end(), {&p, &ones});
    if (needs_v) temporary.push_back(&v);
    MakeTemporary(call_, temporary);

    Solve(batch_, with_u ? call_.out_grad[kU] : Array(), call_.out_grad[kX], p, v);
    const Matrices target = Matrices::Of(a_grad.Reshaped(call_.in[kA].shape));
    Multiply(call_, Matrices::Of(p), Matrices::Of(out[kX].Reshaped(v.shape)).Transposed(), target,
             a_grad.request, -1);
    if (with_u && a_grad.request != Request::kSkip) {
      Multiply(call_, Matrices::Of(out[kU]), Matrices::Of(v).Transposed(), target, Request::kAdd,
               -1);
    }
    if (!p_is_b_grad && b_grad.request != Request::kSkip) {  // A sum is a product with ones.
      Launch<BandMask>(call_, [&](auto& job) { job.mask = ones; });
      Multiply(call_, Matrices::Of(ones), {p.data, batch_, 1, a_.rows * k_},
               {b_grad.data, b_batch_, 1, a_.rows * k_}, b_grad.request);
    }
    Copy(call_, v, c_grad);
  }

 private:
  // `given` are the batch axes of the right sides.
  void Solve(const Shape& given, const Array& b, const Array& c, const Array& u,
             const Array& x) const {
    if (ElementCount(batch_) * k_ * (a_.rows + a_.cols) == 0) return;
    BatchAxes axes;
    ForEachBatchAxis(a_.batch, given, batch_,
                     [&](const BatchAxis& axis, bool) { Append(axes, axis); });
    const auto operand = [](const Array& array, bool present) {
      return present && ElementCount(array.shape) > 0 ? static_cast<T*>(array.data) : nullptr;
    };
    Launch<SolveSystems>(call_, [&](auto& job) {
      job.axes = &axes;
      job.system = {factors_,
                    a_.rows,
                    a_.cols,
                    k_,
                    Matrices::Of(out[kFirstFactor]).template First<T>(),
                    Matrices::Of(out[kSecondFactor]).template First<T>(),
                    operand(b, b.type != DType::kUnknown),
                    operand(c, c.type != DType::kUnknown),
                    operand(u, u.request != Request::kSkip),
                    operand(x, x.request != Request::kSkip),
                    u.request == Request::kAdd,
                    x.request == Request::kAdd};
    });
  }

  const Call<Xpu, T>& call_;
  const Factors factors_;
  const Matrices a_;
  const Shape b_batch_, batch_;
  const Index k_;

 public:
  std::vector<Array> out;  // The call's, with memory for the factors.
};

// For the second order, whose products need matrices: an array like B or X as such.
inline Value AsColumns(Graph& g, const Value& value, const Value& b) {
  return g.Apply("_mxop_as_columns", {value, b});
}

inline Value ShapedLike(Graph& g, const Value& value, const Value& like) {
  return g.Apply("reshape_like", {value, like});
}

}  // namespace mxop
