// What crosses the border in a callback from MXNet: the values of a graph, and errors.
#pragma once

#include <nnvm/node.h>

#include <new>
#include <string>

#include "definition/graph.h"

namespace mxop {

inline Value ToValue(const nnvm::NodeEntry& entry) {
  return {entry.node, entry.index, entry.version};
}

inline nnvm::NodeEntry ToEntry(const Value& value) {
  return {std::static_pointer_cast<nnvm::Node>(value.node), value.index, value.version};
}

// Returns work(), and makes what it throws into an error that names the operator.
template <class Work>
auto NamingErrors(const std::string& name, const Work& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    throw dmlc::Error("MXNetError: " + name + ": the process is out of memory");
  } catch (const std::exception& error) {
    // The C API catches only this type in some places, and Python reads the prefix as the class.
    throw dmlc::Error("MXNetError: " + name + ": " + error.what());
  }
}

}  // namespace mxop
