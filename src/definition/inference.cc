#include "definition/inference.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace mxop {
namespace {

std::string Tuple(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "" : ", ") + item;
  return "(" + text + (items.size() == 1 ? ",)" : ")");
}

std::string AxisNames(bool batched, std::initializer_list<Dim*> axes) {
  std::vector<std::string> names;
  if (batched) names.emplace_back("...");
  for (const Dim* axis : axes) names.emplace_back(axis->name);
  return Tuple(names);
}

}  // namespace

std::string ToText(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const Index size : shape) sizes.push_back(size == kUnknownSize ? "?" : Text(size));
  return Tuple(sizes);
}

Index ElementCount(const Shape& shape) {
  if (std::count(shape.begin(), shape.end(), kUnknownSize) > 0) return kUnknownSize;
  Index count = 1;
  for (const Index size : shape) {
    if (__builtin_mul_overflow(count, size, &count)) count = std::numeric_limits<Index>::max();
  }
  return count;
}

std::string MatrixAt(Index item, const Shape& shape) {
  Shape index(shape.begin(), shape.end() - 2);
  if (index.empty()) return "the matrix";
  for (auto axis = index.rbegin(); axis != index.rend(); ++axis) {
    const Index size = std::exchange(*axis, item % *axis);
    item /= size;
  }
  return "the matrix at index " + (index.size() == 1 ? Text(index[0]) : ToText(index));
}

bool ShapeSlot::Merge(const Shape& expected) {
  Shape merged = shape_.value_or(expected);
  if (merged.size() != expected.size()) return false;
  for (std::size_t axis = 0; axis < expected.size(); ++axis) {
    if (merged[axis] == kUnknownSize) merged[axis] = expected[axis];
    if (expected[axis] != kUnknownSize && merged[axis] != expected[axis]) return false;
  }
  shape_ = std::move(merged);
  return true;
}

void ShapeSlot::Match(Shape* batch, std::initializer_list<Dim*> axes) {
  // An axis at a time, since one Dim may stand for two axes, as in a square matrix.
  const std::optional<Shape> received = shape_;
  for (std::size_t next = 0; next <= axes.size(); ++next) {
    Shape expected = batch == nullptr ? Shape() : *batch;
    for (const Dim* axis : axes) expected.push_back(axis->size);
    if (!Merge(expected)) {
      const bool any_known = std::any_of(expected.begin(), expected.end(),
                                         [](Index size) { return size != kUnknownSize; });
      Fail(*name_, " must have shape ", AxisNames(batch != nullptr, axes),
           any_known ? " = " + ToText(expected) : "", ", got ", ToText(*received));
    }
    if (next < axes.size()) axes.begin()[next]->size = (shape_->end() - axes.size())[next];
    if (batch != nullptr) batch->assign(shape_->begin(), shape_->end() - axes.size());
  }
}

void ShapeSlot::Is(std::initializer_list<Dim*> axes) { Match(nullptr, axes); }

void ShapeSlot::Is(std::optional<Shape>& batch, std::initializer_list<Dim*> axes) {
  if (!batch && !shape_) return;
  if (!batch) {
    if (shape_->size() < axes.size()) {
      Fail(*name_, " must have shape ", AxisNames(true, axes), ", got ", ToText(*shape_));
    }
    batch.emplace(shape_->size() - axes.size(), kUnknownSize);
  }
  Match(&*batch, axes);
}

void ShapeSlot::Is(const Shape& shape) {
  if (!Merge(shape)) Fail(*name_, " must have shape ", ToText(shape), ", got ", ToText(*shape_));
}

void ShapeSlot::IsScalar() {
  // The mode may differ between the passes, so a known shape stands.
  Is((shape_ ? shape_->empty() : NumpyShapesAreOn()) ? Shape{} : Shape{1});
}

void ShapeSlot::IsSameAs(ShapeSlot& other) {
  if (other.shape_) Is(*other.shape_);
  if (shape_) other.Is(*shape_);
}

void TypeSlot::Is(DType type) {
  DefaultsTo(type);
  if (type != DType::kUnknown) IsOneOf({type});
}

void TypeSlot::IsOneOf(std::initializer_list<DType> types) const {
  if (type_ == DType::kUnknown || std::count(types.begin(), types.end(), type_) > 0) return;
  std::string names;
  for (const DType& type : types) {
    names += Text(names.empty() ? "" : &type + 1 == types.end() ? " or " : ", ", Name(type));
  }
  Fail(*name_, " must have type ", names, ", got ", Name(type_));
}

void TypeSlot::IsSameAs(TypeSlot& other) {
  DefaultsTo(other.type_);
  other.DefaultsTo(type_);
  Require(type_ == other.type_, *name_, " must have the type of ", *other.name_, ", ",
          Name(other.type_), ", got ", Name(type_));
}

void TypeSlot::DefaultsTo(DType type) {
  if (type_ == DType::kUnknown) type_ = type;
}

}  // namespace mxop
