// Broadcasting and products on an operator's arrays, for matmul and for the gradients of others.
#pragma once

#include "definition/operator.h"
#include "operator/matmul/matmul.h"

namespace mxop {

inline Shape BatchOf(const Shape& shape) {
  return {shape.begin(), shape.end() - std::min<std::size_t>(shape.size(), 2)};
}

inline Shape BroadcastBatch(const Shape& a, const Shape& b) {
  Shape batch = BatchOf(a), other = BatchOf(b);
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

// Calls visit(axis, is_summed) for each batch axis, the fastest first. Strides count matrices.
template <class Visit>
void ForEachBatchAxis(const Shape& left, const Shape& right, const Shape& target, Visit visit) {
  Offsets strides{1, 1, 1};
  for (std::size_t depth = 0; depth < std::max(left.size(), right.size()); ++depth) {
    const auto size = [&](const Shape& s) { return depth < s.size() ? s.rbegin()[depth] : 1; };
    const auto step = [&](const Shape& s, Index& stride) {
      return size(s) == 1 ? 0 : std::exchange(stride, stride * size(s));
    };
    visit(BatchAxis{size(left) == 1 ? size(right) : size(left),
                    {step(left, strides.left), step(right, strides.right),
                     step(target, strides.target)}},
          size(target) == 1);
  }
}

// An array as a batch of matrices, in the orientation in which it enters a product.
struct Matrices {
  void* data;
  Shape batch;
  Index rows, cols;
  bool stored_transposed = false;

  static Matrices Of(const Array& array) {
    return {array.data, BatchOf(array.shape), array.shape.end()[-2], array.shape.back()};
  }
  Matrices Transposed() const { return {data, batch, cols, rows, !stored_transposed}; }
  Index elements() const { return rows * cols; }

  template <class T>
  Matrix<T> First() const {
    T* first = static_cast<T*>(data);
    return stored_transposed ? RowMajor(first, cols, rows).Transposed()
                             : RowMajor(first, rows, cols);
  }
};

// Gives the target factor * left * right, summed over the batch axes that it lacks.
template <class Xpu, class T>
void Multiply(const Call<Xpu, T>& call, const Matrices& left, const Matrices& right,
              const Matrices& target, Request request, int factor = 1) {
  if (request == Request::kSkip || ElementCount(target.batch) * target.elements() == 0) return;
  ProductPlan<T> plan{left.First<T>(),
                      right.First<T>(),
                      target.First<T>(),
                      {request == Request::kAdd, static_cast<T>(factor)}};
  ForEachBatchAxis(left.batch, right.batch, target.batch, [&](BatchAxis axis, bool is_summed) {
    const Offsets step = axis.strides;
    axis.strides = {step.left * left.elements(), step.right * right.elements(),
                    step.target * target.elements()};
    plan.AddAxis(axis, is_summed);
  });
  Launch<BatchedProduct>(call, [&](auto& job) { job.plan = &plan; });
}

// Obeys the target's request. The types may differ.
template <class Xpu, class T>
void Copy(const Call<Xpu, T>& call, const Array& source, const Array& target) {
  if (target.request == Request::kSkip) return;
  Launch<Transfer>(call, [&](auto& job) {
    job = {source.data,
           target.data,
           source.type,
           target.type,
           ElementCount(source.shape),
           target.request == Request::kAdd};
  });
}

}  // namespace mxop
