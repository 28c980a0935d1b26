// The bridge between this compiler and the one that built MXNet.
//
// MXNet 1.9.1's wheels were built with GCC 4.8, whose standard library differs from every later
// one in three ways. No other file knows about them.
//
//  1. std::string is the old reference-counted one. CMake sets _GLIBCXX_USE_CXX11_ABI to match.
//  2. std::unordered_map is 48 bytes, not 56, which moves the later members of nnvm::NodeAttrs and
//     nnvm::Node. We read those types through the mirrors below and never construct, copy or
//     destroy one: the host does that, through its C API.
//  3. std::function<R(A...)> calls its invoker with A..., not A&&.... A callback that we hand to
//     the host needs an invoker of that signature, and we may call a function of the host's only
//     if all of its parameters are references.
//
// For a host built by a later compiler, the mirrors are the real types and the rest is a no-op.
#pragma once

#include <mxnet/op_attr_types.h>
#include <nnvm/c_api.h>
#include <nnvm/node.h>
#include <nnvm/symbolic.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "definition/options.h"

namespace mxop::abi {

#if MXOP_HOST_GCC48

// std::unordered_map<std::string, std::string>: all items are on one singly linked list.
struct Dict {
  struct Link {
    Link* next;
    std::pair<const std::string, std::string> item;
  };
  void* buckets;
  std::size_t bucket_count;
  Link* first;
  std::size_t size;
  float max_load_factor;
  std::size_t next_resize;
};

struct NodeAttrs {
  const nnvm::Op* op;
  std::string name;
  Dict dict;
  dmlc::any parsed;
  std::vector<std::shared_ptr<nnvm::Symbol>> subgraphs;
};

struct Node {
  NodeAttrs attrs;
  std::vector<nnvm::NodeEntry> inputs;
  std::vector<nnvm::ObjectPtr> control_deps;
  dmlc::any info;
};

static_assert(sizeof(std::string) == sizeof(void*), "needs -D_GLIBCXX_USE_CXX11_ABI=0");
static_assert(sizeof(Dict) == 48);
// The dictionary's 8 bytes must be the only difference from the declarations in NNVM's headers.
static_assert(sizeof(NodeAttrs) + 8 == sizeof(nnvm::NodeAttrs));
static_assert(sizeof(Node) + 8 == sizeof(nnvm::Node));

inline Attributes Items(const Dict& dict) {
  Attributes items;
  for (const Dict::Link* link = dict.first; link != nullptr; link = link->next) {
    items.emplace_back(link->item);
  }
  return items;
}

// Returns a std::function that only the host can call.
template <class R, class... A>
std::function<R(A...)> ForHost(std::function<R(A...)> callback) {
  using Callback = std::function<R(A...)>;
  // Both libraries lay a std::function out like this, and agree on the manager's protocol.
  struct Layout {
    const Callback* stored;  // A callable that is one pointer is stored in place.
    void* unused_storage;
    void* manager;
    R (*invoker)(const Layout&, A...);
  };
  static_assert(sizeof(Layout) == sizeof(Callback));

  const Callback* target = new Callback(std::move(callback));  // Operators are never unregistered.
  Callback bridged = [target](A... args) { return (*target)(std::forward<A>(args)...); };
  reinterpret_cast<Layout&>(bridged).invoker = [](const Layout& self, A... args) {
    return (*self.stored)(std::forward<A>(args)...);
  };
  return bridged;
}

#else

using NodeAttrs = nnvm::NodeAttrs;
using Node = nnvm::Node;

inline Attributes Items(const std::unordered_map<std::string, std::string>& dict) {
  return {dict.begin(), dict.end()};
}

template <class Callback>
Callback ForHost(Callback callback) {
  return callback;
}

#endif

inline NodeAttrs& View(nnvm::NodeAttrs& attrs) { return reinterpret_cast<NodeAttrs&>(attrs); }
inline const NodeAttrs& View(const nnvm::NodeAttrs& attrs) {
  return reinterpret_cast<const NodeAttrs&>(attrs);
}
inline Node& View(nnvm::Node& node) { return reinterpret_cast<Node&>(node); }

// Stands in for Op::set_attr, which hands the host a std::function of its own making. This writes
// the operator's row in the host's table directly.
template <class Value>
void SetAttribute(const nnvm::Op& op, const char* key, Value value) {
  // nnvm::OpMap, whose members are private. A row is a value and its priority; 0 means unset.
  struct Table {
    std::string key;
    std::vector<std::pair<Value, int>> rows;
  };
  static_assert(sizeof(Table) == sizeof(nnvm::OpMap<Value>));
  constexpr int kDefaultPriority = 10;

  auto& map = const_cast<nnvm::OpMap<Value>&>(nnvm::Op::GetAttr<Value>(key));
  auto& rows = reinterpret_cast<Table&>(map).rows;
  const auto& all = dmlc::Registry<nnvm::Op>::List();  // In the order of the rows.
  const std::size_t index = std::find(all.begin(), all.end(), &op) - all.begin();
  if (rows.size() <= index) rows.resize(index + 1);
  rows[index] = {std::move(value), kDefaultPriority};
}

template <class Callback>
void SetCallback(const nnvm::Op& op, const char* key, Callback callback) {
  SetAttribute(op, key, ForHost(std::move(callback)));
}

// Puts `wrapper(original, arguments...)` in the place of a callback of the host's, all of whose
// parameters are const references.
template <class Callback, class Wrapper>
void WrapCallback(const nnvm::Op& op, const char* key, Wrapper wrapper) {
  const Callback original = nnvm::Op::GetAttr<Callback>(key)[&op];
  SetCallback<Callback>(
      op, key, [original, wrapper](const auto&... args) { return wrapper(original, args...); });
}

// A variable of MXNet's engine, which goes once its last user has run.
inline std::shared_ptr<mxnet::engine::Var> NewVariable() {
  // Never destroyed, since states may outlive the statics.
  static const auto& do_nothing =
      *new mxnet::Engine::SyncFn(ForHost(mxnet::Engine::SyncFn([](mxnet::RunContext) {})));
  return {mxnet::Engine::Get()->NewVariable(), [](mxnet::engine::Var* variable) {
            mxnet::Engine::Get()->DeleteVariable(do_nothing, mxnet::Context::CPU(), variable);
          }};
}

// Stands in for OpStatePtr::Create, whose deleter hands the engine a std::function of its own
// making. `state` must keep `variable` alive.
template <class State>
mxnet::OpStatePtr NewState(mxnet::engine::VarHandle variable, State state) {
  struct Cell {  // OpStatePtr::OpState, which is private.
    mxnet::engine::VarHandle variable;
    State* state;
  };
  static_assert(sizeof(std::shared_ptr<Cell>) == sizeof(mxnet::OpStatePtr));
  mxnet::OpStatePtr result;
  reinterpret_cast<std::shared_ptr<Cell>&>(result).reset(
      new Cell{variable, new State(std::move(state))}, [](Cell* cell) {
        delete cell->state;
        delete cell;
      });
  return result;
}

// Returns a symbol's only output, and frees the symbol.
inline nnvm::NodeEntry TakeEntry(SymbolHandle symbol) {
  const nnvm::NodeEntry entry = static_cast<nnvm::Symbol*>(symbol)->outputs.at(0);
  NNSymbolFree(symbol);
  return entry;
}

// Has the host construct a node that has neither a name nor inputs yet.
inline nnvm::ObjectPtr NewNode(const std::string& op_name, const Attributes& attributes) {
  std::vector<const char*> keys, values;
  for (const auto& [key, value] : attributes) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  OpHandle op = nullptr;
  SymbolHandle symbol = nullptr;
  if (NNGetOpHandle(op_name.c_str(), &op) != 0 ||
      NNSymbolCreateAtomicSymbol(op, keys.size(), keys.data(), values.data(), &symbol) != 0) {
    Fail("MXNet could not make a ", op_name, " node: ", NNGetLastError());
  }
  return TakeEntry(symbol).node;
}

}  // namespace mxop::abi
