// Shape and type inference.
//
// MXNet asks with whatever it knows so far, about inputs and outputs alike. An operator states its
// rule once, and what is known flows through it in every direction.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "kernel/error.h"
#include "kernel/types.h"

namespace mxop {

inline constexpr Index kUnknownSize = -1;
using Shape = std::vector<Index>;

// Python's spelling, with ? for an unknown size: "(2, ?)", "(3,)".
std::string ToText(const Shape& shape);
// The number of elements, or kUnknownSize.
Index ElementCount(const Shape& shape);

// Names a matrix by its place in an array of this shape: "the matrix at index (1, 0)".
std::string MatrixAt(Index item, const Shape& shape);

// A size that several arrays have in common. The first array that knows it fixes it.
struct Dim {
  const char* name;
  Index size = kUnknownSize;
};

// What is known about the shape of one input or output.
class ShapeSlot {
 public:
  explicit ShapeSlot(const std::string& name) : name_(&name) {}

  const std::string& name() const { return *name_; }
  // Empty while not even the number of axes is known.
  const std::optional<Shape>& shape() const { return shape_; }

  // Requires exactly these axes. Sizes flow both ways, between the array and the Dims.
  void Is(std::initializer_list<Dim*> axes);
  // Requires any number of batch axes and then these. The batch axes flow both ways too.
  void Is(std::optional<Shape>& batch, std::initializer_list<Dim*> axes);
  // Requires this shape, where it is known.
  void Is(const Shape& shape);
  // One number: no axes in NumPy mode, and (1,) in the legacy API, which has no scalars.
  void IsScalar();
  // The shape flows both ways.
  void IsSameAs(ShapeSlot& other);

 private:
  // Returns false if the array's shape contradicts `expected`.
  bool Merge(const Shape& expected);
  void Match(Shape* batch, std::initializer_list<Dim*> axes);

  const std::string* name_;
  std::optional<Shape> shape_;
};

// What is known about the type of one input or output.
class TypeSlot {
 public:
  explicit TypeSlot(const std::string& name) : name_(&name) {}

  DType type() const { return type_; }

  void Is(DType type);
  void IsOneOf(std::initializer_list<DType> types) const;
  // The type flows both ways.
  void IsSameAs(TypeSlot& other);
  void DefaultsTo(DType type);

 private:
  const std::string* name_;
  DType type_ = DType::kUnknown;
};

inline constexpr std::initializer_list<DType> kFloatTypes = {DType::kFloat32, DType::kFloat64};

template <class Slot>
struct Slots {
  std::vector<Slot> in, out;
};
using Shapes = Slots<ShapeSlot>;
using Types = Slots<TypeSlot>;

// Runs constraints twice, so that what a later line learns reaches the earlier ones.
template <class Constraints>
void InBothDirections(const Constraints& constraints) {
  constraints();
  constraints();
}

// The shape rule of an operator that maps matrices to matrices of their shape.
inline void SameMatrices(Shapes& shapes, Dim& rows, Dim& cols) {
  std::optional<Shape> batch;
  InBothDirections([&] {
    shapes.in[0].Is(batch, {&rows, &cols});
    shapes.out[0].Is(batch, {&rows, &cols});
  });
}

// The type rule of an operator whose arrays all have one float type.
template <class Options>
void OneFloatType(Types& types, const Options&) {
  types.in[0].IsOneOf(kFloatTypes);
  for (TypeSlot& input : types.in) input.IsSameAs(types.in[0]);
  for (TypeSlot& output : types.out) output.IsSameAs(types.in[0]);
}

// Whether MXNet is in NumPy mode, where an array may have no axes.
bool NumpyShapesAreOn();

}  // namespace mxop
