// One execution of an operator: its arrays, and the device that they are on.
#pragma once

#include <utility>
#include <vector>

#include "definition/inference.h"
#include "kernel/device.h"
#include "kernel/labels.h"
#include "kernel/stored_rows.h"
#include "kernel/tensor.h"
#include "kernel/workspace.h"

namespace mxop {

// An array as MXNet passes it. It converts to whichever view a job asks for.
struct Array {
  void* data = nullptr;
  Shape shape;
  DType type = DType::kUnknown;  // Stays unknown for an array that is absent.
  Request request = Request::kSkip;

  Array Reshaped(Shape new_shape) const { return {data, std::move(new_shape), type, request}; }

  // Leading axes are merged, or added, to reach the rank.
  template <class Xpu, int kRank, class T>
  operator Tensor<Xpu, kRank, T>() const {
    Require(type == kDTypeOf<T> || type == DType::kUnknown, "internal error: expected ",
            Name(kDTypeOf<T>), ", got ", Name(type));
    mshadow::Shape<kRank> sizes;
    for (int axis = 0; axis < kRank; ++axis) sizes[axis] = type == DType::kUnknown ? 0 : 1;
    const int rank = static_cast<int>(shape.size());
    for (int axis = 0; axis < rank; ++axis) sizes[std::max(0, axis + kRank - rank)] *= shape[axis];
    return {static_cast<T*>(data), sizes};
  }

  template <class Xpu, int kRank, class T>
  operator Result<Xpu, kRank, T>() const {
    return {*this, request};
  }

  operator Labels() const { return {data, type, request}; }

  // The array must be a matrix.
  operator StoredRows() const {
    const bool absent = type == DType::kUnknown;
    return {data, type, absent ? 0 : shape.at(0), absent ? 0 : shape.at(1), request};
  }
};

// An array of the forward or backward pass, named by its place in the forward operator.
struct Role {
  enum Kind { kIn, kOut, kInGrad, kOutGrad };
  Kind kind;
  std::size_t index;
  bool optional = false;

  bool on_input_side() const { return kind == kIn || kind == kInGrad; }
};

constexpr Role In(std::size_t index) { return {Role::kIn, index}; }
constexpr Role Out(std::size_t index) { return {Role::kOut, index}; }
constexpr Role InGrad(std::size_t index) { return {Role::kInGrad, index}; }
constexpr Role OutGrad(std::size_t index) { return {Role::kOutGrad, index}; }
// Absent, rather than zeros, when MXNet can tell that nothing used the output.
constexpr Role OptionalOutGrad(std::size_t index) { return {Role::kOutGrad, index, true}; }

// To save memory, an executor may run a node again in the backward pass, as its "mirror". Only a
// stateful operator is told. The two share their state.
enum class Mirroring { kNone, kHasMirror, kIsMirror };

// The lists are indexed like the forward operator's inputs and outputs, in both passes.
struct UntypedCall {
  std::vector<Array> in, out;
  std::vector<Array> in_grad, out_grad;
  bool training;
  bool may_be_recorded;  // If not, a backward pass is unlikely. It must still work.
  Device device;
  decltype(Device::workspace) temporary_space;  // Apart from the kernels' own.
  void* untyped_state = nullptr;
  Mirroring mirroring = Mirroring::kNone;

  template <class State>
  State& state() const {
    return *static_cast<State*>(untyped_state);
  }

  Array& operator[](Role role) {
    std::vector<Array>* lists[] = {&in, &out, &in_grad, &out_grad};
    return lists[role.kind]->at(role.index);
  }
};

// T is the float type that the operator computes in.
template <class Xpu, class T>
struct Call : UntypedCall {};

// Has fill(job) set a Job's fields, and runs its kernel on the call's device.
template <template <class, class> class Job, class Xpu, class T, class Fill>
void Launch(const Call<Xpu, T>& call, const Fill& fill) {
  Job<Xpu, T> job{};
  fill(job);
  Dispatch(job, call.device);
}

// Gives the arrays, which have their shapes, new memory of type T to be written. It lasts from one
// Launch to the next, until the pass ends or calls this again.
template <class Xpu, class T>
void MakeTemporary(const Call<Xpu, T>& call, const std::vector<Array*>& arrays) {
  if (arrays.empty()) return;
  Device device = call.device;
  device.workspace = call.temporary_space;
  CarveWorkspace(device, [&](Arena& arena) {
    for (Array* array : arrays) {
      *array = {arena.Take<T>(ElementCount(array->shape)), array->shape, kDTypeOf<T>,
                Request::kWrite};
    }
  });
}

// Writes a line to MXNet's log.
void Log(const std::string& message);

}  // namespace mxop
