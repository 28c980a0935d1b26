// The loss, and its first two parts as an operator for one shard of the classes.
#include "operator/margin_softmax_loss/options_op.h"

namespace mxop {
namespace {

using Options = MarginSoftmaxOptions;
enum Inputs { kLabel = kWeight + 1, kSampleM2, kSampleM3, kHardAbove, kHardShift, kSeed };
enum Outputs { kLoss, kPred, kRowSummaries, kInverseLengths, kKeptCosines, kKeptCentres, kLast };
// In which the two operators differ.
constexpr std::size_t kCountedRows = kLast, kBestCosine = kLoss, kShardSums = kLast;

// A shard may have been told of more than its own.
Options WithClassesInUse(Options options, Index centres) {
  options.classes_in_use = std::max(options.classes_in_use, centres / options.sub_centers);
  return options;
}

void InferShapes(Shapes& shapes, const Options& options) {
  RequireRadians("m2", options.m2);
  Require(options.precision != Precision::kInt8 || options.gradient_samples,
          "precision 'int8' needs gradient_samples, such as 4096, got None");
  Dim batch{"batch"};
  Index centres = kUnknownSize;
  InBothDirections([&] {
    centres = InferMatrixShapes(shapes, options, batch);
    for (const Inputs input : {kLabel, kSampleM2, kSampleM3, kHardAbove, kHardShift}) {
      shapes.in[input].Is({&batch});
    }
    if (options.reduction == Reduction::kNone) shapes.out[kLoss].Is({&batch});
    shapes.out[kPred].Is({&batch});
  });
  if (options.reduction != Reduction::kNone) shapes.out[kLoss].IsScalar();
  shapes.out[kRowSummaries].Is(Shape{batch.size, kRowSummarySize});
  shapes.out[kInverseLengths].Is(Shape{centres});
  shapes.in[kSeed].Is(Shape{1});
  shapes.out[kKeptCentres].Is(Shape{options.gradient_samples ? 2 : 1});
  const bool known = batch.size != kUnknownSize && centres != kUnknownSize;
  shapes.out[kKeptCosines].Is(Shape{
      known ? KeptWords(WithClassesInUse(options, centres), batch.size, centres) : kUnknownSize});
  shapes.out[kLast].Is(options.is_shard ? Shape{batch.size, options.shard_sums_size()} : Shape{1});
}

void InferTypes(Types& types, const Options& options) {
  InferMatrixTypes(types, options);
  const DType computed_in = types.out[kLoss].type();
  for (const Inputs input : {kSampleM2, kSampleM3, kHardAbove, kHardShift}) {
    types.in[input].Is(computed_in);
  }
  types.in[kLabel].IsOneOf(kLabelTypes);
  types.in[kSeed].Is(DType::kInt32);
  if (options.is_shard) {
    types.out[kPred].Is(DType::kInt32);
  } else {
    types.out[kPred].IsSameAs(types.in[kLabel]);
  }
  types.in[kLabel].DefaultsTo(computed_in);
  types.out[kRowSummaries].Is(DType::kFloat64);
  types.out[kInverseLengths].Is(computed_in);
  types.out[kKeptCosines].Is(DType::kFloat32);
  types.out[kKeptCentres].Is(DType::kInt32);
  types.out[kLast].Is(options.is_shard ? DType::kFloat64 : DType::kInt32);
}

template <class Xpu, class T>
void FillInputs(MarginSoftmaxInputs& job, const Call<Xpu, T>& call, const Options& options) {
  const Options resolved = WithDevicesPrecision<Xpu>(options, call.training);
  FillMatrices(job, call, WithClassesInUse(resolved, call.in[kWeight].shape.at(0)));
  job.seed = static_cast<const std::int32_t*>(call.in[kSeed].data);
}

const auto kForward = [](const auto& call, const Options& options) {
  Launch<MarginSoftmaxForward>(call, [&](auto& job) {
    FillInputs(job, call, options);
    job.label = call.in[kLabel];
    RequireLabelTypeFits(job.label.type, job.classes());
    job.expects_backward = call.training || call.may_be_recorded;
    job.draws = call.training && options.gradient_samples;
    job.margins.m2 = call.in[kSampleM2];
    job.margins.m3 = call.in[kSampleM3];
    job.hard_above = call.in[kHardAbove];
    job.hard_shift = call.in[kHardShift];
    if (options.is_shard) {
      job.best_cosine = call.out[kBestCosine];
      job.shard_sums = call.out[kShardSums];
    } else {
      job.loss = call.out[kLoss];
      job.counted_rows = call.out[kCountedRows];
    }
    job.pred = call.out[kPred];
    job.row_summaries = call.out[kRowSummaries];
    job.inverse_lengths = call.out[kInverseLengths];
    job.kept_cosines = call.out[kKeptCosines];
    job.kept_centres = call.out[kKeptCentres];
  });
};

const auto kBackward = [](const auto& call, const Options& options) {
  Launch<MarginSoftmaxBackward>(call, [&](auto& job) {
    FillInputs(job, call, options);
    job.label = LabelsIn<RowSummary>(call.out[kRowSummaries].data);
    job.samples = options.gradient_samples.value_or(0);
    if (options.is_shard) {
      job.shard_sums_grad = call.out_grad[kShardSums];
    } else {
      job.loss_grad = call.out_grad[kLoss];
      job.counted_rows = call.out[kCountedRows];
    }
    job.row_summaries = call.out[kRowSummaries];
    job.inverse_lengths = call.out[kInverseLengths];
    job.kept_cosines = call.out[kKeptCosines];
    job.kept_centres = call.out[kKeptCentres];
    job.data_grad = call.in_grad[kData];
    job.weight_grad = call.in_grad[kWeight];
    job.margin_grads.m2 = call.in_grad[kSampleM2];
    job.margin_grads.m3 = call.in_grad[kSampleM3];
  });
};

// `first` and `last` name the outputs that differ, and `reads` what else the backward pass needs.
Operator<Options> OverClasses(Operator<Options> op, const std::string& first,
                              const std::string& last, std::vector<Role> reads) {
  reads.insert(reads.end(), {In(kData), In(kWeight), In(kSeed), Out(kRowSummaries),
                             Out(kInverseLengths), Out(kKeptCosines), Out(kKeptCentres)});
  return WithGradientSamples(
             WithPrecision(WithScale(WithSampleMargins(WithLabel(WithMatrices(op))))))
      .Input("hard_above", "Another class's cosine c above this, for each row, is hard.",
             &Options::use_hard_negatives)
      .Input("hard_shift", "A hard cosine counts as c * (hard_shift + c), for each row.",
             &Options::use_hard_negatives)
      .Input("seed", "One int32, given with gradient_samples. Each step needs a new one.",
             &Options::gradient_samples)
      .Option("use_hard_negatives", &Options::use_hard_negatives,
              "Whether the inputs hard_above and hard_shift are given. They get no gradient.")
      .Option("interclass_threshold", &Options::interclass_threshold,
              "Another class's cosine above this counts as 0, and gets no gradient. "
              "None and 0 filter nothing.",
              Between(-1, 1))
      .Option("return_pred", &Options::return_pred,
              "Also returns the best class without the margin.")
      .Outputs(
          {first, "pred", "row_summaries", "inverse_lengths", "kept_cosines", "kept_centres", last})
      .Infer(InferShapes, InferTypes)
      .Forward(kForward)
      .Backward(reads, {InGrad(kData), InGrad(kWeight), InGrad(kSampleM2), InGrad(kSampleM3)},
                kBackward);
}

OperatorSpec MarginSoftmaxLoss() {
  const Operator<Options> op("mxop_margin_softmax_loss",
                             R"(The cross-entropy of each sample under a margin softmax.

The rows of data and weight are normalised. The logits are ``scale * cos(theta)``, and the target's
is ``scale * (cos(m1 * theta + m2) - m3)``. ArcFace is m2=0.5, CosFace m3=0.35, SphereFace m1=1.35.)");
  return OverClasses(WithMarginOptions(op), "output", "counted_rows",
                     {OutGrad(kLoss), Out(kCountedRows)})
      .Choice("reduction", &Options::reduction, {"none", "mean", "sum"},
              "Returns each row's loss, their mean without the ignored rows, or their sum.")
      .Option(
          "check", &Options::check,
          "Whether a bad label is an error. Otherwise that row's loss and the gradients are NaN, "
          "and a GPU is not waited for.")
      .VisibleOutputs([](const Options& options) { return options.return_pred ? 2 : 1; });
}
MXOP_REGISTER(MarginSoftmaxLoss);

OperatorSpec Shard() {
  const Operator<Options> op("_mxop_shard", "Sums up each row over some of the classes.");
  // The backward pass reads best_cosine only for its type.
  return OverClasses(AsShard(op), "best_cosine", "sums", {OutGrad(kShardSums), Out(kBestCosine)})
      .Option("classes_in_use", &Options::classes_in_use,
              "Those of all shards, for gradient_samples.", AtLeast(0))
      .Option("label_smoothing", &Options::label_smoothing,
              "That of the merge. gradient_samples needs to know if there is any.", Between(0, 1))
      .Option("draw_stream", &Options::draw_stream,
              "Tells apart the draws of shards that number their classes alike.",
              Between(0, INT32_MAX))
      .VisibleOutputs([](const Options&) { return int{kShardSums} + 1; });
}
MXOP_REGISTER(Shard);

}  // namespace
}  // namespace mxop
