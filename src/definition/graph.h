// Builds the graph of an operator's gradient.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "definition/options.h"

namespace mxop {

// One output of one node.
struct Value {
  std::shared_ptr<void> node;
  std::uint32_t index = 0, version = 0;
};

// The node to be differentiated, with its inputs and outputs and the outputs' gradients.
class Graph {
 public:
  std::string name;
  Attributes attributes;
  std::vector<Value> in, out, out_grad;

  // Adds a node and returns its first output. One of MXNet's backward operators takes its shapes
  // and its state from the node that made `forward`.
  Value Apply(const std::string& op, const std::vector<Value>& inputs,
              const Attributes& options = {}, const Value& forward = {});

  Value ZerosLike(const Value& value) { return Apply("zeros_like", {value}); }

  // elemwise_add goes through oneDNN, which fails on an empty array.
  Value Add(const Value& a, const Value& b) { return Apply("broadcast_add", {a, b}); }
  Value Subtract(const Value& a, const Value& b) { return Apply("elemwise_sub", {a, b}); }
  Value Multiply(const Value& a, const Value& b) { return Apply("elemwise_mul", {a, b}); }
  Value Scale(const Value& a, double factor) {
    return Apply("_mul_scalar", {a}, {{"scalar", Text(factor)}});
  }

  // out_grad[index], which is like `like`. MXNet's zeros for an unused output learn their shape and
  // type from this difference.
  Value OutGradLike(std::size_t index, const Value& like) {
    return Subtract(out_grad[index], ZerosLike(like));
  }

  // A factor of a matrix product: a value, or Transposed(value).
  struct Factor {
    Factor(Value value) : value(std::move(value)) {}
    Value value;
    bool transposed = false;
  };
  Value Product(const Factor& a, const Factor& b) {
    return Apply("mxop_matmul", {a.value, b.value},
                 {{"transa", Text(a.transposed)}, {"transb", Text(b.transposed)}});
  }

  // Whether the value is the zeros that MXNet supplies for an output that nothing used.
  static bool IsZeros(const Value& value);

 private:
  int nodes_added_ = 0;
};

inline Graph::Factor Transposed(const Value& value) {
  Graph::Factor factor(value);
  factor.transposed = true;
  return factor;
}

}  // namespace mxop
