#include "operator/second_order/rule.h"

#include <algorithm>

namespace mxop::second_order {

Backward::Backward(RecordedCall& call) : StockOptions(call.attributes), call(call) {
  for (std::size_t i = 0; i < call.in.size(); ++i) {
    in.emplace_back(call, call.in[i], call.in_info[i]);
  }
  for (std::size_t i = 0; i < call.out.size(); ++i) {
    const Value& gradient = call.out_grad[i];
    h.push_back(Graph::IsZeros(gradient) ? Term(0) : Term(call, gradient, call.out_info[i]));
  }
}

Term Backward::Again(const Term& dy, const Term& forward) const {
  Terms inputs = in;
  inputs[0] = dy;
  return Apply(call.op, inputs, call.attributes, call.out_info[0], WithoutProbes(forward.value()));
}

RecordedGradient ToGradient(const Rule& rule) {
  return [rule](RecordedCall& call) {
    const Backward backward(call);
    const Terms terms = rule(backward);
    std::vector<Value> gradients(call.in.size());
    for (std::size_t i = 0; i < std::min(terms.size(), gradients.size()); ++i) {
      if (terms[i].is(0)) continue;
      const ArrayInfo& input = call.in_info[i];
      const Value value = Reshape(Cast(terms[i], input.type), input.shape).value();
      // MXNet orders the terms of a long sum by changing their nodes, so each must be a new one.
      const auto is_it = [&](const Term& given) { return given.value().node == value.node; };
      const bool is_old = std::any_of(backward.in.begin(), backward.in.end(), is_it) ||
                          std::any_of(backward.h.begin(), backward.h.end(), is_it);
      gradients[i] = is_old || LacksForwardNode(value) ? call.Apply("_copy", {value}) : value;
    }
    return gradients;
  };
}

Value InfiniteAtZero(Graph& g, const Value& y) {
  return g.Subtract(y, g.Apply("log", {g.Apply("_not_equal_scalar", {y}, {{"scalar", "0"}})}));
}

void AddRule(const Names& operators, const Rule& rule) {
  for (const std::string& op : operators) SetGradient(op, ToGradient(rule));
}

}  // namespace mxop::second_order
