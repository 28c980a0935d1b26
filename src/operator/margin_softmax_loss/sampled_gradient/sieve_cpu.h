// The CPU's quick test of whether a pair can still be drawn.
#pragma once

#include "kernel/cpu/select.h"
#include "operator/margin_softmax_loss/sampled_gradient/pair_list_cpu.h"

namespace mxop::MXOP_TARGET {

// What the sieves of all threads read.
template <class T>
struct SievedRows {
  const MarginSoftmaxOptions* options;
  DrawKeys keys;
  const std::uint32_t* row_keys;
  RowRules<T> rules;
};

// Lets all pairs through that a row's floor draws, and up to an eighth more. It compares the
// logarithms of both sides of e >= u floor, which takes no exponential.
template <class T>
class Sieve {
 public:
  // `batch` is whole vectors.
  Sieve(Arena& arena, Index batch) : top_(arena.Take<T>(batch)), bar_(arena.Take<T>(batch)) {}

  // For the rows from `n` on, one for each lane. Nothing reaches a floor of NaN.
  template <class V>
  MXOP_INLINE void SetFloors(Index n, V top_cosine, V floor) const {
    constexpr T kSlack = 1e-3;  // Far more than the rounding errors, here and in Drawn.
    floor = floor == floor ? floor * Lane<V>{kTicketUnit} : V{} + INFINITY;
    const auto tops = Convert<T>(top_cosine), bars = LogOrLess(Convert<float>(floor)) - kSlack;
    std::memcpy(top_ + n, &tops, sizeof(tops));
    std::memcpy(bar_ + n, &bars, sizeof(bars));
  }

  // These two fill `target` with the pairs that pass. It needs room for all.
  template <bool kHasRule>
  void SiftBlock(const SievedRows<T>& rows, const Matrix<T> cosines, Index first_centre,
                 PairRun<T>& target) const {
    const Test<kHasRule> test(*this, rows);
    PairRun<T> passed{target.places, target.cosines, 0};
    for (Index i = 0; i < cosines.rows; ++i) {
      const Keys<T> centre_keys = Keys<T>{} + rows.keys.OfCentre(first_centre + i);
      const Keys<T> first_places = PlaceOfPair(Convert<std::uint32_t>(LaneIndices<T>()), i);
      AppendPassing(cosines.cols, passed, [&](Index n) MXOP_INLINE_LAMBDA {
        const Vec<T> cosine = Load(cosines.Row(i) + n);
        return Tested{first_places + PlaceOfPair<std::uint32_t>(n, 0), cosine,
                      test(cosine, centre_keys, AdjacentRows<T>{n})};
      });
    }
    target = passed;
  }

  template <bool kHasRule>
  void SiftRun(const SievedRows<T>& rows, const PairRun<T> source, const BlockKeys& centre_keys,
               PairRun<T>& target) const {
    const Test<kHasRule> test(*this, rows);
    PairRun<T> passed{target.places, target.cosines, 0};
    AppendPassing(source.size, passed, [&](Index first) MXOP_INLINE_LAMBDA {
      const PairVector<T> pairs(source, first);
      return Tested{pairs.places(), pairs.cosines(),
                    test(pairs.cosines(), pairs.OfCentres(centre_keys), pairs)};
    });
    target = passed;
  }

 private:
  template <bool kHasRule>
  struct Test {
    Test(const Sieve& sieve, const SievedRows<T>& rows)
        : top(sieve.top_),
          bar(sieve.bar_),
          rows(rows),
          scale(rows.options->scale),
          highest_smoothing_ticket(rows.options->draws_smoothing()
                                       ? 1.001 / (rows.options->smoothing_floor() * kTicketUnit)
                                       : 0) {}

    template <class OfRows>
    MXOP_INLINE Mask<T> operator()(Vec<T> cosine, Keys<T> centre_keys,
                                   const OfRows& of_rows) const {
      const auto ticket = Convert<float>(Tickets(of_rows(rows.row_keys), centre_keys));
      const Vec<T> value = rows.rules.template Values<kHasRule>(cosine, of_rows);
      const Vec<T> above_bar = (value - of_rows(top)) * scale - of_rows(bar) - LogOrLess(ticket);
      const Vec<T> room = Max(above_bar, highest_smoothing_ticket - Convert<T>(ticket));
      return (cosine == kHidden<T> ? cosine : room) >= 0;
    }

    const T *top, *bar;
    SievedRows<T> rows;
    T scale, highest_smoothing_ticket;
  };

  struct Tested {
    Keys<T> places;
    Vec<T> cosines;
    Mask<T> passes;
  };

  template <class TestAt>
  MXOP_INLINE static void AppendPassing(Index count, PairRun<T>& run, const TestAt& test_at) {
    const auto append = [&](const Tested& pairs) MXOP_INLINE_LAMBDA {
      StoreSelected(run.places + run.size, pairs.places, pairs.passes);
      run.size += StoreSelected(run.cosines + run.size, pairs.cosines, pairs.passes);
    };
    // A store's address depends on the tests before it, and a CPU may hold back the next test's
    // loads until it knows that address. So several tests go first.
    constexpr int kGroup = 4;
    Index first = 0;
    for (; first + kGroup * kLanes<T> <= count; first += kGroup * kLanes<T>) {
      Tested group[kGroup];
      MXOP_UNROLL
      for (int i = 0; i < kGroup; ++i) group[i] = test_at(first + i * kLanes<T>);
      MXOP_UNROLL
      for (int i = 0; i < kGroup; ++i) append(group[i]);
    }
    for (; first < count; first += kLanes<T>) append(test_at(first));
  }

  // Between log(x) - 0.06 and log(x): a float's bits are its exponent, and then a chord of log2.
  template <class Floats>
  MXOP_INLINE static auto LogOrLess(Floats x) {
    constexpr double kLn2 = 0.693147180559945;
    return Convert<T>(reinterpret_cast<decltype(x < x)>(x)) * T(kLn2 * 0x1p-23) - T(kLn2 * 127);
  }

  T *top_, *bar_;
};

}  // namespace mxop::MXOP_TARGET
