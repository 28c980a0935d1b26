// The operands are small integers, so every product is exact and must match to the bit.
#include "kernel/cpu/gemm.h"

#include <memory>
#include <random>

#include "testing.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
struct OwnedMatrix {
  // Two spare elements between rows show a store that runs past a row's end.
  OwnedMatrix(Index rows, Index cols, bool column_major, std::mt19937& random) {
    if (column_major) std::swap(rows, cols);
    storage.resize(rows == 0 ? 0 : (rows - 1) * (cols + 2) + cols);
    for (T& value : storage) value = static_cast<int>(random() % 7) - 3;
    view = {storage.data(), rows, cols, cols + 2, 1};
    if (column_major) view = view.Transposed();
  }

  std::vector<T> storage;
  Matrix<T> view;
};

template <class T>
void CheckProduct(Index rows, Index cols, Index depth, std::mt19937& random) {
  const auto coin = [&] { return random() % 2 == 0; };
  const OwnedMatrix<T> a(rows, depth, coin(), random), b(depth, cols, coin(), random);
  const OwnedMatrix<T> c(rows, cols, coin(), random);
  const Update<T> update = random() % 5 == 0 ? Update<T>::SubtractTermByTerm()
                                             : Update<T>{coin(), coin() ? T{1} : T{-2}};
  const int threads = 1 + random() % 6;

  std::vector<T> expected = c.storage;
  Matrix<T> expected_view = c.view;
  expected_view.data = expected.data();
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < cols; ++j) {
      T sum = 0;
      for (Index k = 0; k < depth; ++k) sum += a.view(i, k) * b.view(k, j);
      expected_view(i, j) = (update.add ? expected_view(i, j) : 0) + update.factor * sum;
    }
  }

  std::unique_ptr<char[]> memory;
  const auto workspace = [&](std::size_t bytes) {
    memory.reset(new char[bytes]);
    return memory.get();
  };
  const auto scratch = CarveWorkspace({MXOP_TARGET_ISA, threads, workspace}, [&](Arena& arena) {
    return TakeGemmScratch<T>(arena, threads, std::max({rows, cols, depth}));
  });
  ParallelGemm(a.view, b.view, c.view, update, scratch);
  Require(c.storage == expected, rows, " x ", depth, " times ", depth, " x ", cols);
}

template <class T>
void EveryTileShape() {
  std::mt19937 random(0);
  for (Index rows = 0; rows <= 2 * kTileRows + 3; ++rows) {
    for (Index cols = 0; cols <= 2 * kPanelWidth<T> + 1; ++cols) {
      CheckProduct<T>(rows, cols, random() % 20, random);
    }
  }
}
MXOP_TEST(EveryTileShape);

template <class T>
void SizesAroundTheCacheBlocks() {
  std::mt19937 random(1);
  const Index sizes[] = {1, 47, 49, 128, 255, 256, 257, 520};
  for (int trial = 0; trial < 40; ++trial) {
    Index shape[] = {sizes[random() % 8], sizes[random() % 8], sizes[random() % 3]};
    std::shuffle(std::begin(shape), std::end(shape), random);
    CheckProduct<T>(shape[0], shape[1], shape[2], random);
  }
}
MXOP_TEST(SizesAroundTheCacheBlocks);

template <class T>
void ThinAndSmallShapes() {
  std::mt19937 random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    const Index longest = trial % 20 == 0 ? 5000 : 70;
    Index shape[] = {1 + Index(random() % 9), 1 + Index(random() % 17),
                     1 + Index(random() % longest)};
    std::shuffle(std::begin(shape), std::end(shape), random);
    CheckProduct<T>(shape[0], shape[1], shape[2], random);
  }
}
MXOP_TEST(ThinAndSmallShapes);

}  // namespace
}  // namespace mxop::MXOP_TARGET
