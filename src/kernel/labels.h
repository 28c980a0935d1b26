// Class indices in any of the types that MXNet programs use for them, and their checks.
#pragma once

#include <cmath>
#include <cstddef>
#include <initializer_list>
#include <optional>

#include "kernel/error.h"
#include "kernel/tensor.h"

namespace mxop {

inline constexpr std::initializer_list<DType> kLabelTypes = {
    DType::kInt32, DType::kInt64, DType::kFloat16, DType::kFloat32, DType::kFloat64};

struct Labels {
  void* data;
  DType type;
  Request request;  // Matters only when the labels are an output.
  Index stride = 1;

  // Calls `use` with the data as a typed pointer.
  template <class Use>
  MXOP_SHARED auto Visit(Use use) const {
    switch (type) {
      case DType::kInt32:
        return use(static_cast<std::int32_t*>(data));
      case DType::kInt64:
        return use(static_cast<std::int64_t*>(data));
      case DType::kFloat16:
        return use(static_cast<mshadow::half::half_t*>(data));
      case DType::kFloat32:
        return use(static_cast<float*>(data));
      default:
        return use(static_cast<double*>(data));
    }
  }

  // A double holds every valid label exactly, and every invalid one well enough to report it.
  MXOP_SHARED double operator[](Index row) const {
    return Visit([&](auto* labels) { return static_cast<double>(labels[row * stride]); });
  }

  // A negative `label` stands for no class: NaN in a float type, -1 in an integer type.
  MXOP_SHARED void Put(Index row, Index label) const {
    if (request == Request::kSkip) return;
    const bool integral = type == DType::kInt32 || type == DType::kInt64;
    const double value = label < 0 && !integral ? NAN : static_cast<double>(label);
    Visit([&](auto* labels) {
      labels[row * stride] = static_cast<std::remove_reference_t<decltype(*labels)>>(value);
    });
  }
};

// By the backward pass a loader may have refilled its buffer of labels. So the forward pass notes
// each one in the Row that it leaves, and this reads them there.
template <class Row>
Labels LabelsIn(void* rows) {
  static_assert(offsetof(Row, label) == 0);
  return {rows, DType::kFloat64, Request::kSkip, sizeof(Row) / sizeof(double)};
}

// In place of a class index, for a row that does not count.
inline constexpr Index kIgnored = -1;

MXOP_SHARED bool IsClass(double label, Index classes) {
  return label >= 0 && label < static_cast<double>(classes) && label == std::floor(label);
}

[[noreturn]] inline void FailBadLabel(double label, Index row, Index classes,
                                      std::optional<Index> ignore_label = {}) {
  Fail("label must be an integer in [0, ", classes, ")",
       ignore_label ? Text(" or ignore_label (", *ignore_label, ")") : "", ", got ", label,
       " at row ", row);
}

// A float type that cannot tell all classes apart would train the wrong ones without a sign.
inline void RequireLabelTypeFits(DType type, Index classes) {
  if (type != DType::kFloat16 && type != DType::kFloat32) return;
  const Index largest_exact = Index{1} << (type == DType::kFloat16 ? 11 : 24);
  Require(classes - 1 <= largest_exact, "label must have a type that holds all ", classes,
          " classes exactly (such as int32), got ", Name(type));
}

}  // namespace mxop
