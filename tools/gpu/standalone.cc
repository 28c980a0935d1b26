// A host for the operators that is not MXNet: a few C functions, for standalone.py. It runs the
// same *_op.cc and .cu files as the plugin, on GPUs that MXNet's wheels do not support.
#include <algorithm>
#include <iostream>
#include <map>

#include "definition/spec.h"
#include "kernel/cuda/runtime.h"

namespace mxop {

// All that src/definition asks of a host.
bool NumpyShapesAreOn() { return true; }
void Log(const std::string& message) { std::cerr << message << '\n'; }
Value Graph::Apply(const std::string&, const std::vector<Value>&, const Attributes&, const Value&) {
  Fail("graphs need MXNet");
}

namespace {

// standalone.py declares the same two.
struct CArray {
  void* data;
  int type, request, rank;
  Index sizes[8];
};

struct CNode {
  const char* op;
  const char* const* attributes;  // Keys and values in turn, ended by a null.
  CArray *in, *out, *in_grad, *out_grad;
  int output_count, visible_count;
};

const OperatorSpec& SpecOf(const CNode& node) {
  static const auto specs = [] {
    std::map<std::string, OperatorSpec> by_name;
    for (const auto define : OperatorDefinitions()) by_name.emplace(define().name, define());
    return by_name;
  }();
  return specs.at(node.op);
}

std::any OptionsOf(const CNode& node) {
  Attributes attributes;
  for (auto item = node.attributes; *item != nullptr; item += 2)
    attributes.emplace_back(item[0], item[1]);
  return ParseOptions(SpecOf(node).options, SpecOf(node).defaults, attributes);
}

std::vector<Array> ToArrays(const CArray* arrays, std::size_t count) {
  std::vector<Array> result;
  for (const CArray* a = arrays; a < arrays + count; ++a) {
    result.push_back({a->data, Shape(a->sizes, a->sizes + a->rank), static_cast<DType>(a->type),
                      static_cast<Request>(a->request)});
  }
  return result;
}

// Each value of kBlock has memory of its own.
template <int kBlock>
void* Workspace(std::size_t bytes) {
  static void* memory = nullptr;
  static std::size_t capacity = 0;
  if (bytes > capacity) {
    cuda::Check(cudaFree(std::exchange(memory, nullptr)), "freeing the workspace");
    capacity = 0;
    cuda::Check(cudaMalloc(&memory, RoundUp(bytes, 64)), "allocating the workspace");
    capacity = bytes;
  }
  return memory;
}

// Returns null, or the message of the error.
template <class Body>
const char* Guarded(Body body) {
  static std::string message;
  try {
    body();
    cuda::Check(cudaStreamSynchronize(nullptr), "running a kernel");
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* mxop_allocate(void** memory, std::size_t bytes) {
  return Guarded([&] { cuda::Check(cudaMalloc(memory, bytes), "allocating"); });
}

const char* mxop_free(void* memory) {
  return Guarded([&] { cuda::Check(cudaFree(memory), "freeing"); });
}

const char* mxop_copy(void* target, const void* source, std::size_t bytes, int to_device) {
  const cudaMemcpyKind kind = to_device ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
  return Guarded(
      [&] { cuda::Check(cudaMemcpyAsync(target, source, bytes, kind, nullptr), "copying"); });
}

// Fills in the outputs' shapes, types and counts.
const char* mxop_infer(void* opaque_node) {
  return Guarded([&] {
    CNode& node = *static_cast<CNode*>(opaque_node);
    const OperatorSpec& spec = SpecOf(node);
    const std::any options = OptionsOf(node);
    const std::vector<Array> inputs = ToArrays(node.in, spec.inputs.size());
    const Shapes shapes = spec.Infer<ShapeSlot>(options, [&](Shapes& known) {
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (spec.Has(In(i), options)) known.in[i].Is(inputs[i].shape);
      }
    });
    const Types types = spec.Infer<TypeSlot>(options, [&](Types& known) {
      for (std::size_t i = 0; i < inputs.size(); ++i) known.in[i].Is(inputs[i].type);
    });
    node.output_count = spec.outputs.size();
    node.visible_count = spec.visible_outputs(options);
    for (int i = 0; i < node.output_count; ++i) {
      const Shape& shape = shapes.out[i].shape().value();
      node.out[i].type = static_cast<int>(types.out[i].type());
      node.out[i].rank =
          std::copy(shape.begin(), shape.end(), node.out[i].sizes) - node.out[i].sizes;
    }
  });
}

// Runs one pass in training mode, and waits for it.
const char* mxop_run(void* opaque_node, int backward) {
  return Guarded([&] {
    const CNode& node = *static_cast<CNode*>(opaque_node);
    const OperatorSpec& spec = SpecOf(node);
    const std::size_t inputs = spec.inputs.size(), outputs = spec.outputs.size();
    const std::any options = OptionsOf(node);
    const auto state = spec.make_state ? spec.make_state(options) : nullptr;  // Lasts one pass.
    UntypedCall call{ToArrays(node.in, inputs),
                     ToArrays(node.out, outputs),
                     ToArrays(node.in_grad, inputs),
                     ToArrays(node.out_grad, outputs),
                     true,
                     true,
                     {Isa::kBaseline, 1, Workspace<0>},
                     Workspace<1>,
                     state.get()};
    (backward ? *spec.backward : spec.forward).run_on_gpu(call, options);
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace mxop
