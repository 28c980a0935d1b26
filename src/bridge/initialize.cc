// The entry point that mx.library.load calls.
#include <dmlc/registry.h>
#include <nnvm/op.h>

#include "bridge/compatibility.h"
#include "definition/spec.h"
#include "operator/second_order/patch.h"

// Last, because it carries its own copy of dlpack.h.
#include <mxnet/lib_api.h>

namespace mxop {
namespace {

void RegisterOperators() {
  std::vector<OperatorSpec> specs;
  for (const auto define : OperatorDefinitions()) specs.push_back(define());
  const auto registered = [](const OperatorSpec& spec) {
    return dmlc::Registry<nnvm::Op>::Find(spec.name);
  };
  // This library, or a copy at another path, was loaded before. The version is among the docs.
  const auto is_ours = [&](const OperatorSpec& spec) {
    return registered(spec) != nullptr && registered(spec)->description == spec.doc;
  };
  if (std::all_of(specs.begin(), specs.end(), is_ours)) return;

  for (const OperatorSpec& spec : specs) {
    Require(registered(spec) == nullptr, "MXNet already has an operator named ", spec.name,
            ", from its own build, another library or another version of this one");
  }
  for (OperatorSpec& spec : specs) Register(std::move(spec));
  second_order::Patch();
}

}  // namespace
}  // namespace mxop

mxnet::ext::MXReturnValue initialize(int version) {
  try {
    mxop::RequireCompatibleHost(version);
    mxop::ChosenIsa();  // Refuses a bad MXOP_MAX_ISA now rather than in the first kernel.
    mxop::RegisterOperators();
    return mxnet::ext::MX_SUCCESS;
  } catch (const std::exception& error) {
    MX_ERROR_MSG << "mxop_ext: " << error.what();
    return mxnet::ext::MX_FAIL;
  }
}
