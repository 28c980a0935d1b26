// The builder with which each <name>_op.cc defines its operator. docs/dev/adding-an-operator.md
// walks through one.
#pragma once

#include <any>
#include <string>
#include <utility>
#include <vector>

#include "definition/spec.h"

// Adds the operator that `definition()` returns to the library.
#define MXOP_REGISTER(definition) \
  const bool kListed##definition = (OperatorDefinitions().push_back(definition), true)

namespace mxop {

struct NoOptions {};

// `Options` is a struct whose member initialisers are the defaults.
template <class Options = NoOptions>
class Operator {
 public:
  Operator(std::string name, std::string doc) {
    spec_.name = std::move(name);
    spec_.doc = std::move(doc);
    spec_.defaults = Options{};
    spec_.visible_outputs = [](const std::any&) { return 1; };
  }

  Operator& Input(std::string name, std::string doc) {
    spec_.forward.reads.push_back(In(spec_.inputs.size()));
    spec_.inputs.push_back({std::move(name), std::move(doc), nullptr});
    return *this;
  }

  // An input that exists only while `flag`, a bool or an optional, is set. Without it, its Array is
  // absent.
  template <class Flag, class Owner>
  Operator& Input(std::string name, std::string doc, Flag Owner::* flag) {
    Input(std::move(name), std::move(doc));
    spec_.inputs.back().is_given = [flag](const std::any& options) {
      return static_cast<bool>(Typed(options).*flag);
    };
    return *this;
  }

  // An input that the forward pass may change. No optimiser touches it.
  template <class... Flag>
  Operator& AuxiliaryState(std::string name, std::string doc, Flag... flag) {
    Input(std::move(name), std::move(doc), flag...);
    spec_.inputs.back().is_auxiliary_state = true;
    return *this;
  }

  // Gives both passes a State(options), as call.state<State>(). Each executor has its own, which it
  // keeps when it is reshaped. Under autograd a node keeps one for each device, so it lasts as long
  // as a hybridized block's graph, but not from one imperative call to the next. The passes that
  // share one run in the order of their calls.
  template <class State>
  Operator& Stateful() {
    spec_.make_state = [](const std::any& options) {
      return std::make_shared<State>(Typed(options));
    };
    return *this;
  }

  // For an operator whose mirror repeats the original's output. It gets its first input in the
  // place of all others, so whatever made those, such as a random draw, does not run again.
  Operator& MirrorReadsOnlyFirstInput() {
    spec_.mirror_reads_only_first_input = true;
    return *this;
  }

  // A sparse input arrives as the values that it stores, where MXNet would make it dense.
  Operator& ReadsStoredValues() {
    spec_.reads_stored_values = true;
    return *this;
  }

  // Only the first is visible by default. The others carry state to the backward pass.
  Operator& Outputs(std::vector<std::string> names) {
    for (std::size_t i = 0; i < names.size(); ++i) spec_.forward.writes.push_back(Out(i));
    spec_.outputs = std::move(names);
    return *this;
  }

  Operator& VisibleOutputs(int (*count)(const Options&)) {
    spec_.visible_outputs = [count](const std::any& options) { return count(Typed(options)); };
    return *this;
  }

  // `Owner` is Options or one of its bases.
  template <class Field, class Owner>
  Operator& Option(std::string name, Field Owner::* field, std::string doc, Bound bound = {}) {
    const auto parse = [=](const std::string& text, std::any& options) {
      ParseValue(name, text, bound, std::any_cast<Options&>(options).*field);
    };
    spec_.options.push_back({name, DescribeDefault(Options{}.*field), doc, false, parse});
    return *this;
  }

  // For a field that is no option, but differs between operators with the same Options.
  template <class Field, class Owner>
  Operator& Default(Field Owner::* field, Field value) {
    std::any_cast<Options&>(spec_.defaults).*field = value;
    return *this;
  }

  template <class Owner>
  Operator& RequiredOption(std::string name, Index Owner::* field, std::string doc, Bound bound) {
    Option(name, field, doc, bound);
    spec_.options.back().type = "int, required";
    spec_.options.back().required = true;
    return *this;
  }

  // `choices` are the names of the enumerators, in order.
  template <class Enum, class Owner>
  Operator& Choice(std::string name, Enum Owner::* field, std::vector<std::string> choices,
                   std::string doc) {
    const auto parse = [=](const std::string& text, std::any& options) {
      std::any_cast<Options&>(options).*field = static_cast<Enum>(ParseChoice(name, text, choices));
    };
    const std::string type = DescribeChoices(choices, static_cast<std::size_t>(Options{}.*field));
    spec_.options.push_back({name, type, doc, false, parse});
    return *this;
  }

  // The rules serve the backward pass too: a gradient has the shape and type of its array.
  Operator& Infer(void (*shapes)(Shapes&, const Options&), void (*types)(Types&, const Options&)) {
    spec_.infer_shapes = [shapes](Shapes& s, const std::any& options) {
      shapes(s, Typed(options));
    };
    spec_.infer_types = [types](Types& t, const std::any& options) { types(t, Typed(options)); };
    return *this;
  }

  // `run(call, options)` is generic over Call<Xpu, T>. T is the type of the first output.
  template <class Run>
  Operator& Forward(Run run) {
    SetRun(spec_.forward, run);
    return *this;
  }

  // A backward pass with a kernel of its own. Inputs that it leaves out get zero gradients.
  template <class Run>
  Operator& Backward(std::vector<Role> reads, std::vector<Role> writes, Run run) {
    spec_.backward = PassSpec{std::move(reads), std::move(writes), nullptr, nullptr, nullptr};
    SetRun(*spec_.backward, run);
    return *this;
  }

  using GradientRule = std::vector<Value> (*)(Graph&, const Options&);

  // Instead of Backward: a gradient made of other operators.
  Operator& Gradient(GradientRule rule) { return SetGradient(spec_.forward, rule); }

  // Instead of Backward: the outputs count as constants.
  Operator& WithoutGradient() {
    return Gradient([](Graph& graph, const Options&) {
      std::vector<Value> zeros;
      for (const Value& input : graph.in) zeros.push_back(graph.ZerosLike(input));
      return zeros;
    });
  }

  // After Backward: its own gradient, which makes the second order.
  Operator& BackwardGradient(GradientRule rule) { return SetGradient(*spec_.backward, rule); }

  operator OperatorSpec() const { return spec_; }

 private:
  static const Options& Typed(const std::any& options) {
    return std::any_cast<const Options&>(options);
  }

  template <class Xpu, class Run>
  static auto WithFloatType(Run run) {
    return [run](UntypedCall& call, const std::any& options) {
      const Array& first = call.out[0].type != DType::kUnknown ? call.out[0] : call.out_grad[0];
      if (first.type == DType::kFloat64) {
        run(Call<Xpu, double>{std::move(call)}, Typed(options));
      } else {
        run(Call<Xpu, float>{std::move(call)}, Typed(options));
      }
    };
  }

  template <class Run>
  static void SetRun(PassSpec& pass, Run run) {
#ifndef MXOP_WITHOUT_CPU_KERNELS
    pass.run_on_cpu = WithFloatType<cpu>(run);
#endif
#ifdef MXOP_CUDA
    pass.run_on_gpu = WithFloatType<gpu>(run);
#endif
  }

  Operator& SetGradient(PassSpec& pass, GradientRule rule) {
    pass.gradient = [rule](Graph& graph, const std::any& options) {
      return rule(graph, Typed(options));
    };
    return *this;
  }

  OperatorSpec spec_;
};

}  // namespace mxop
