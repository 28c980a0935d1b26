// The screen's bound, against cosines in double and against the float32 product's.
#include "kernel/cpu/screen.h"

#include <memory>
#include <random>

#include "kernel/cpu/rows.h"
#include "testing.h"

namespace mxop::MXOP_TARGET {
namespace {

enum Kind {
  kRandom,
  kCrowded,
  kSparse,
  kOneAxis,
  kWildLength,
  kEqualSizes,
  kHalfOfAWord,
  kZero,
  kKinds
};

// The last kinds fill the bytes and the sums to their limits, with both signs.
void FillRow(float* row, Index dim, Index kind, std::mt19937& random) {
  std::normal_distribution<float> normal;
  const float sign = random() % 2 ? 1 : -1, length = std::pow(10.0f, random() % 61 - 27.0f);
  for (Index k = 0; k < dim; ++k) {
    const float noise = normal(random);
    const bool is_in_first_half = k / (2 * kLanes<float>) % 2 == 0;
    const float choices[] = {noise,
                             std::sin(k + 1.0f) + 0.01f * noise,
                             random() % dim < 3 ? noise : 0,
                             k == dim / 2 ? 200 * sign : noise,
                             length * noise,
                             sign,
                             is_in_first_half ? sign : 0,
                             0};
    row[k] = choices[kind];
  }
}

void CheckBound(Isa isa, Index rows, Index centres, Index dim, std::mt19937& random) {
  std::vector<float> numbers((rows + centres) * dim), inverse_lengths(rows + centres);
  const Matrix<float> all = RowMajor(numbers.data(), rows + centres, dim);
  for (Index i = 0; i < all.rows; ++i) {
    FillRow(all.Row(i), dim, i % kKinds, random);
    const double length = Length(all.Row(i), dim);
    inverse_lengths[i] = length < 1e-30 ? 0 : 1 / length;
    if (i < rows) PutScaled(all.Row(i), all.Row(i), inverse_lengths[i], dim);
  }
  const Matrix<float> directions = all.Rows(0, rows), weight = all.Rows(rows, centres);
  const auto layout = [&](Arena& arena) {
    const ScreenedBatch batch(arena, isa, rows, dim);
    return std::tuple{
        batch, Screen(arena, batch, centres, dim), arena.TakeMatrix<float>(centres, rows),
        arena.TakeMatrix<float>(centres, rows), arena.Take<float>(PackedSize<float>(dim, rows))};
  };
  Arena measure;
  layout(measure);
  const auto memory = std::make_unique<char[]>(measure.used());
  Arena arena(memory.get());
  const auto [batch, screen, rough, products, buffer] = layout(arena);
  batch.Round(directions);
  screen.Round(weight, &inverse_lengths[rows]);
  screen.Multiply(rough);
  Multiply(weight, Pack(directions.Transposed(), buffer), products);
  for (Index i = 0; i < centres; ++i) {
    // Half a step of at most 1/90 in each element, and float32's room.
    Require(screen.errors()[i] < std::sqrt(dim) / 179 + 2e-7 * dim, "a loose bound at width ", dim);
    for (Index n = 0; n < rows; ++n) {
      double product = 0;
      for (Index k = 0; k < dim; ++k) product += 1.0 * weight(i, k) * directions(n, k);
      const float bound = ScreenBound(batch.errors()[n], screen.errors()[i]);
      for (const double exact : {product, 1.0 * products(i, n)}) {
        const double error = std::abs(exact * inverse_lengths[rows + i] - rough(i, n));
        Require(error <= bound, Name(isa), " at width ", dim, ": row ", n, " and centre ", i,
                " are off by ", error, ", beyond ", bound);
      }
    }
  }
}

void TheBoundHolds() {
  std::mt19937 random(0);
  for (const Isa isa : {MXOP_TARGET_ISA, ChosenIsa()}) {
    for (const Index dim : {1, 2, 3, 4, 5, 8, 15, 16, 17, 31, 33, 63, 64, 65, 127, 512, 1000}) {
      CheckBound(isa, 16 * (1 + dim % 5), 19 + dim % 6, dim, random);
    }
    for (const Index dim : {Index{4096}, kWidestScreen})
      CheckBound(isa, 16, 2 * kKinds, dim, random);
  }
}
const bool kListed = (Tests().emplace_back("TheBoundHolds", TheBoundHolds), true);

}  // namespace
}  // namespace mxop::MXOP_TARGET
