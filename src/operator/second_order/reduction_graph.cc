// The second order of the reductions that are not linear, and of the softmax functions.
#include <algorithm>

#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

// dx = dy s(x, y), where dy and y are broadcast along the reduced axes. With t = h dy, dy gets the
// sum of h s, x gets t ds/dx, and y gets the sum of t ds/dy.
struct Reduction {
  Term h, t, x, y;
  Shape kept;

  Reduction(const Backward& b, const Term& x, const Term& y, const Shape& kept)
      : h(b.h[0]), t(h * Reshape(b.in[0], kept)), x(x), y(Reshape(y, kept)), kept(kept) {}

  // For the inputs dy, x and y.
  explicit Reduction(const Backward& b) : Reduction(b, b.in[1], b.in[2], KeptShape(b)) {}

  static Shape KeptShape(const Backward& b) {
    const Shape& shape = b.call.out_info[0].shape;
    const std::vector<Index> axes = b.Integers("axis");
    // No axes mean none for mx.np, and otherwise all.
    if (axes.empty()) return ElementCount(b.in[0].shape()) == 1 ? WithOnly(shape, {}) : shape;
    return b.Flag("exclude") ? WithOnly(shape, axes) : Without(shape, axes);
  }
};

// s = sign(x) |x / y|^(p - 1). Where y is zero, s and all of its derivatives count as zero.
Terms OfNorm(const Reduction& r, double p) {
  if (p == 0) return {Term(0)};  // It counts.
  if (p == 1) return {Fit(r.h * Map("sign", r.x), r.kept)};
  const Term y(r.y.graph(), InfiniteAtZero(r.y.graph(), r.y.value()), r.y.info());
  const Term ratio = r.x / y, size = Map("abs", ratio) + (r.y == 0), t = r.t * (p - 1) / y;
  const Term slope = p == 2 ? ratio : Map("sign", ratio) * Power(size, p - 1);
  return {Fit(r.h * slope, r.kept), t * Power(size, p - 2), -Fit(t * slope, r.kept)};
}

// An array, and its change in the direction h.
struct Dual {
  Term value, change;

  Dual operator*(const Dual& other) const {
    return {value * other.value, change * other.value + value * other.change};
  }
  Dual Part(Index axis, Index begin, Index size) const {
    return {Slice(value, axis, begin, size), Slice(change, axis, begin, size)};
  }
  Dual Before(const Dual& other, Index axis) const {
    return {Concatenate(value, other.value, axis), Concatenate(change, other.change, axis)};
  }
  Dual OnesLike() const {
    const Term zeros = Zeros(value.graph(), value.info());
    return {zeros + 1, zeros};
  }
};

// For each element, the product of the others with which it is reduced. Halves are multiplied until
// one element is left. There is no division, so this and its derivatives are right at zeros too.
Dual ProductOfOthers(const Dual& x, const Shape& kept) {
  const Shape& shape = x.value.shape();
  const auto reduced = std::mismatch(shape.begin(), shape.end(), kept.begin()).first;
  if (reduced == shape.end()) return x.OnesLike();
  const Index axis = reduced - shape.begin(), size = *reduced, half = CeilDiv(size, Index{2});
  const Dual even = size % 2 == 0 ? x : x.Before(x.Part(axis, 0, 1).OnesLike(), axis);
  const Dual left = even.Part(axis, 0, half), right = even.Part(axis, half, half);
  const Dual rest = ProductOfOthers(left * right, kept);
  return (rest * right).Before(rest * left, axis).Part(axis, 0, size);
}

// s is the product of the others, and its Jacobian is symmetric.
Terms OfProduct(const Backward& b) {
  const Reduction r(b);
  if (ElementCount(r.x.shape()) == 0) return {};
  const DType type = r.t.info().type;
  const Dual others = ProductOfOthers({Cast(r.x, type), Cast(r.h, type)}, r.kept);
  return {Fit(r.h * others.value, r.kept), Reshape(b.in[0], r.kept) * others.change};
}

// The inputs are four gradients, x and four outputs. The flag tells which call Python got.
Terms OfNumpyNorm(const Backward& b) {
  constexpr double kOfAllElements = -2, kEuclidean = 1;
  const Term& x = b.in[4];
  const double flag = b.Number("flag", -1), p = b.Number("ord", 2);
  const std::vector<Index> axes =
      b.Integers("axis", x.shape().size() < 2 ? Shape{-1} : Shape{-2, -1});
  Require(flag == kOfAllElements || flag == kEuclidean || axes.size() == 1,
          "a second order needs a norm of vectors, or Frobenius's");
  const Shape kept = flag == kOfAllElements ? WithOnly(x.shape(), {}) : Without(x.shape(), axes);
  Terms gradients = OfNorm(Reduction(b, x, b.in[5], kept), p);
  gradients.insert(gradients.begin() + 1, 3, 0);
  return gradients;
}

// The inputs are dy and y, with x and the lengths between them for some options. Beyond a length y
// is zero, which the formulas need not know. `sign` is that of x in the exponent.
Terms OfSoftmax(const Backward& b, double sign, bool is_log) {
  const Term &dy = b.in[0], &y = b.in.back();
  const Term h = b.h[0] / (sign * b.Number("temperature", 1));
  const auto sum = [&](const Term& x) {
    return Fit(x, Without(y.shape(), b.Integers("axis", {-1})));
  };
  Terms gradients(b.in.size());
  if (is_log) {  // dx = dy - e^y sum(dy)
    const Term weighted = h * Map("exp", y);
    gradients.front() = h - sum(weighted);
    gradients.back() = weighted * -sum(dy);
  } else {  // dx = y (dy - sum(y dy))
    const Term centred = h - sum(h * y);
    gradients.front() = y * centred;
    gradients.back() = dy * centred - h * sum(y * dy);
  }
  return gradients;
}

}  // namespace

void AddReductionRules() {
  AddRule({"_backward_norm"},
          [](const Backward& b) { return OfNorm(Reduction(b), b.Number("ord", 2)); });
  AddRule({"_backward_npi_norm"}, OfNumpyNorm);
  // s = 1 wherever x = y, so for every element of a tie.
  AddRule({"_backward_max", "_backward_min", "_backward_np_max", "_backward_np_min"},
          [](const Backward& b) {
            const Reduction r(b);
            return Terms{Fit(r.h * (r.x == r.y), r.kept)};
          });
  AddRule({"_backward_prod", "_backward_np_prod"}, OfProduct);

  AddRule({"_backward_softmax"}, [](const Backward& b) { return OfSoftmax(b, 1, false); });
  AddRule({"_backward_softmin"}, [](const Backward& b) { return OfSoftmax(b, -1, false); });
  AddRule({"_backward_log_softmax"}, [](const Backward& b) { return OfSoftmax(b, 1, true); });
}

}  // namespace mxop::second_order
