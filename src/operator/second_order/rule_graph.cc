#include "operator/second_order/rule.h"

#include <algorithm>
#include <cctype>

namespace mxop::second_order {

std::string StockOptions::String(const std::string& option, const std::string& otherwise) const {
  for (const auto& [name, text] : attributes_) {
    if (name == option && text != "None") return text;
  }
  return otherwise;
}

double StockOptions::Number(const std::string& option, double otherwise) const {
  const std::string text = String(option);
  if (!text.empty()) ParseValue(option, text, {}, otherwise);
  return otherwise;
}

bool StockOptions::Flag(const std::string& option, bool otherwise) const {
  const std::string text = String(option);
  if (!text.empty()) ParseValue(option, text, {}, otherwise);
  return otherwise;
}

// MXNet has accepted the text already, as a number, a tuple or a list.
std::vector<Index> StockOptions::Integers(const std::string& option,
                                          std::vector<Index> otherwise) const {
  std::string text = String(option);
  std::replace_if(
      text.begin(), text.end(), [](char c) { return c != '-' && !std::isdigit(c); }, ' ');
  std::istringstream numbers(text);
  std::vector<Index> integers;
  for (Index integer = 0; numbers >> integer;) integers.push_back(integer);
  return integers.empty() ? otherwise : integers;
}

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

void AddRule(const Names& operators, const Rule& rule) {
  for (const std::string& op : operators) SetGradient(op, ToGradient(rule));
}

}  // namespace mxop::second_order
