// Everything about an operator, in a form that needs no templates. definition/operator.h fills it
// in and bridge/registration.cc hands it to MXNet.
#pragma once

#include <any>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "definition/call.h"
#include "definition/graph.h"
#include "definition/inference.h"
#include "definition/options.h"

namespace mxop {

// The forward or the backward pass. Each is an operator of its own to MXNet.
struct PassSpec {
  std::vector<Role> reads, writes;
  // The second is empty in a build without CUDA. An operator without either only has a gradient.
  std::function<void(UntypedCall&, const std::any& options)> run_on_cpu, run_on_gpu;
  // Returns the gradient of each array in `reads`. Absent arrays appear as zeros in the Graph.
  std::function<std::vector<Value>(Graph&, const std::any& options)> gradient;
};

struct OperatorSpec {
  struct Argument {
    std::string name, doc;
    std::function<bool(const std::any& options)> is_given;  // Empty if it always is.
    bool is_auxiliary_state = false;
  };

  std::string name, doc;
  std::vector<Argument> inputs;
  std::vector<std::string> outputs;
  std::function<std::size_t(const std::any& options)> visible_outputs;
  std::vector<OptionSpec> options;
  std::any defaults;
  std::function<void(Shapes&, const std::any& options)> infer_shapes;
  std::function<void(Types&, const std::any& options)> infer_types;
  PassSpec forward;
  std::optional<PassSpec> backward;
  std::function<std::shared_ptr<void>(const std::any& options)> make_state;  // Usually empty.
  bool mirror_reads_only_first_input = false;
  bool reads_stored_values = false;

  // False for an optional input that these options leave out, and for its gradient.
  bool Has(Role role, const std::any& options) const {
    return !role.on_input_side() || !inputs[role.index].is_given ||
           inputs[role.index].is_given(options);
  }

  // What follows about the shapes or the types of all arrays, once tell(slots) has entered what a
  // host knows. The result refers to this spec's names.
  template <class Slot, class Tell>
  Slots<Slot> Infer(const std::any& options, const Tell& tell) const {
    Slots<Slot> slots;
    for (const Argument& input : inputs) slots.in.emplace_back(input.name);
    for (const std::string& output : outputs) slots.out.emplace_back(output);
    tell(slots);
    if constexpr (std::is_same_v<Slot, ShapeSlot>) {
      infer_shapes(slots, options);
    } else {
      InBothDirections([&] { infer_types(slots, options); });
    }
    return slots;
  }
};

// A gradient shares the slot of its array.
template <class Slot>
Slot& SlotOf(Slots<Slot>& slots, Role role) {
  return (role.on_input_side() ? slots.in : slots.out)[role.index];
}

// The functions that define the library's operators. They must not run before the host is checked.
inline std::vector<OperatorSpec (*)()>& OperatorDefinitions() {
  static std::vector<OperatorSpec (*)()> definitions;
  return definitions;
}

// Registers the forward pass under the spec's name, and any backward pass as _backward_<name>.
void Register(OperatorSpec spec);

}  // namespace mxop
