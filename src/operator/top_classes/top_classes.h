// Each row's k classes with the highest cosines, without ever holding all cosines.
//
// The walk over the centres is the loss's. Each row keeps its best classes so far in a heap, whose
// worst member is the bar for the next. In random order about k log(C / k) classes pass it, so
// nearly all of the time is the matrix product's. The CPU saves most of that: the screen's bound
// shows which few classes could pass, and only their cosines are computed in float32.
#pragma once

#include "operator/margin_softmax_loss/candidate.h"
#include "operator/margin_softmax_loss/margin_softmax_loss.h"

namespace mxop {

// The best of the candidates that one row was offered.
template <class T>
struct BestClasses {
  Candidate<T>* heap;  // No member beats one of its two children.
  Index k;

  MXOP_SHARED void Clear() const {
    for (Index i = 0; i < k; ++i) heap[i] = {};
  }

  MXOP_SHARED T bar() const { return heap[0].cosine; }

  MXOP_SHARED void Offer(T cosine, Index index) const {
    const auto candidate = Candidate<T>::Of(cosine, index);
    if (candidate.Beats(heap[0])) ReplaceWorst(candidate, k);
  }

  MXOP_SHARED void OfferAll(const BestClasses& other) const {
    for (Index i = 0; i < k; ++i) Offer(other.heap[i].cosine, other.heap[i].index);
  }

  // Leaves the best first. It is no heap afterwards.
  MXOP_SHARED void Sort() const {
    for (Index last = k - 1; last > 0; --last) {
      const Candidate<T> worst = heap[0];
      ReplaceWorst(heap[last], last);
      heap[last] = worst;
    }
  }

  MXOP_SHARED void ReplaceWorst(Candidate<T> candidate, Index size) const {
    Index place = 0;
    for (Index child = 1; child < size; child = 2 * place + 1) {
      if (child + 1 < size && heap[child].Beats(heap[child + 1])) ++child;
      if (!candidate.Beats(heap[child])) break;
      heap[place] = heap[child];
      place = child;
    }
    heap[place] = candidate;
  }
};

template <class Xpu, class T>
struct TopOutputs {
  Index k;
  Result<Xpu, 2, T> cosines;
  Result<Xpu, 2, std::int32_t> classes;

  // Uses up `best`. A row that met a NaN has no order: it gets NaN and -1 throughout.
  MXOP_SHARED void Put(Index n, const BestClasses<T>& best) const {
    best.Sort();
    const bool met_nan = best.heap[0].cosine == T{INFINITY};
    for (Index i = 0; i < k; ++i) {
      cosines.Put(n * k + i, met_nan ? T{NAN} : best.heap[i].cosine);
      classes.Put(n * k + i, met_nan ? -1 : best.heap[i].index);
    }
  }
};

// It has no labels.
template <class Xpu, class T>
struct TopClasses : MarginSoftmaxInputs {
  TopOutputs<Xpu, T> top;

  MXOP_SHARED Index ClassOf(Index centre) const {
    return options.first_class + centre / options.sub_centers;
  }
};

// The best of what several shards found, of shape (shards, batch, k).
template <class Xpu, class T>
struct MergeTopClasses {
  Tensor<Xpu, 3, T> cosines;
  Tensor<Xpu, 3, std::int32_t> classes;
  TopOutputs<Xpu, T> top;

  MXOP_SHARED Index batch() const { return cosines.size(1); }

  // `scratch` holds k candidates for each row.
  MXOP_SHARED void Put(Index n, Candidate<T>* scratch) const {
    const BestClasses<T> best{scratch + n * top.k, top.k};
    best.Clear();
    for (Index shard = 0; shard < cosines.size(0); ++shard) {
      const Index first = (shard * batch() + n) * top.k;
      for (Index i = first; i < first + top.k; ++i) best.Offer(cosines.dptr_[i], classes.dptr_[i]);
    }
    top.Put(n, best);
  }
};

}  // namespace mxop
