#include "operator/margin_softmax_loss/options_op.h"
#include "operator/margin_softmax_loss/shards/merge_shards.h"

namespace mxop {
namespace {

using Options = MarginSoftmaxOptions;
enum Inputs { kSums, kLabel, kSampleM2, kSampleM3 };

void InferShapes(Shapes& shapes, const Options& options) {
  RequireRadians("m2", options.m2);
  Dim shards{"shards"}, batch{"batch"}, sums{"sums", options.shard_sums_size()};
  InBothDirections([&] {
    shapes.in[kSums].Is({&shards, &batch, &sums});
    for (const Inputs input : {kLabel, kSampleM2, kSampleM3}) shapes.in[input].Is({&batch});
    shapes.out[0].Is({&batch});
  });
  Require(shards.size != 0, "sums must come from at least one shard, got none");
}

void InferTypes(Types& types, const Options&) {
  for (const Inputs input : {kSums, kSampleM2, kSampleM3}) types.in[input].Is(DType::kFloat64);
  types.in[kLabel].IsOneOf(kLabelTypes);
  types.in[kLabel].DefaultsTo(DType::kFloat64);
  types.out[0].Is(DType::kFloat64);
}

template <class Xpu>
void Run(const Call<Xpu, double>& call, const Options& options, bool is_backward) {
  Launch<MergeShards>(call, [&](auto& job) {
    job.options = options;
    job.is_backward = is_backward;
    job.sums = call.in[kSums];
    job.label = call.in[kLabel];
    job.margins.m2 = call.in[kSampleM2];
    job.margins.m3 = call.in[kSampleM3];
    job.loss = call.out[0];
    job.loss_grad = call.out_grad[0];
    job.sums_grad = call.in_grad[kSums];
    job.margin_grads.m2 = call.in_grad[kSampleM2];
    job.margin_grads.m3 = call.in_grad[kSampleM3];
  });
}

template <class Xpu>
void Run(const Call<Xpu, float>&, const Options&, bool) {}  // InferTypes rules it out.

template <bool kIsBackward>
const auto kPass =
    [](const auto& call, const Options& options) { Run(call, options, kIsBackward); };

OperatorSpec Merge() {
  Operator<Options> op("_mxop_merge_shards", "Each row's loss, from the sums of all shards.");
  op.Input(
      "sums",
      "Those of _mxop_shard, stacked: of shape (shards, batch, 3), or 4 with gradient_samples.");
  return WithGradientSamples(WithMarginOptions(WithScale(WithSampleMargins(WithLabel(op)))))
      .RequiredOption("classes_in_use", &Options::classes_in_use, "Those that the sums are over.",
                      AtLeast(1))
      .Outputs({"output"})
      .Infer(InferShapes, InferTypes)
      .Forward(kPass<false>)
      .Backward({OutGrad(0), In(kSums), In(kLabel), In(kSampleM2), In(kSampleM3)},
                {InGrad(kSums), InGrad(kSampleM2), InGrad(kSampleM3)}, kPass<true>);
}
MXOP_REGISTER(Merge);

}  // namespace
}  // namespace mxop
