// Tells Python how kernels run. It is an operator because the thread count is that of MXNet's
// worker thread, and because the library exports nothing but MXNet's entry points.
#include <algorithm>

#include "definition/operator.h"

namespace mxop {
namespace {

constexpr Index kTextBytes = 256;
#ifdef MXOP_CUDA
constexpr const char* kHasCuda = "true";
#else
constexpr const char* kHasCuda = "false";
#endif

void InferShapes(Shapes& shapes, const NoOptions&) { shapes.out[0].Is(Shape{kTextBytes}); }

void InferTypes(Types& types, const NoOptions&) { types.out[0].Is(DType::kUint8); }

const auto kForward = [](const auto& call, const NoOptions&) {
  Require(call.device.stream == nullptr, "the output must be on the CPU, got a GPU");
  std::string json = Text(R"({"version": ")", MXOP_VERSION, R"(", "isa": ")", Name(call.device.isa),
                          R"(", "threads": )", call.device.threads, R"(, "cuda": )", kHasCuda, "}");
  json.resize(kTextBytes, ' ');
  const Result<cpu, 1, std::uint8_t> text = call.out[0];
  for (Index i = 0; i < kTextBytes; ++i) text.Put(i, json[i]);
};

OperatorSpec RuntimeInfo() {
  return Operator("_mxop_runtime_info", "How mxop_ext " MXOP_VERSION " runs, as bytes of JSON.")
      .Outputs({"output"})
      .Infer(InferShapes, InferTypes)
      .Forward(kForward);
}
MXOP_REGISTER(RuntimeInfo);

}  // namespace
}  // namespace mxop
