#include "operator/top_classes/top_classes.h"

#include "operator/margin_softmax_loss/options_op.h"

namespace mxop {
namespace {

struct Options : MarginSoftmaxOptions {
  Index k = 1;
};

enum Arrays { kCosines, kClasses };

template <class Xpu, class T>
TopOutputs<Xpu, T> OutputsOf(const Call<Xpu, T>& call, Index k) {
  return {k, call.out[kCosines], call.out[kClasses]};
}

void InferShapes(Shapes& shapes, const Options& options) {
  Dim batch{"batch"}, k{"k", options.k};
  Index centres = kUnknownSize;
  InBothDirections([&] {
    centres = InferMatrixShapes(shapes, options, batch);
    for (ShapeSlot& output : shapes.out) output.Is({&batch, &k});
  });
  if (options.is_shard || centres == kUnknownSize) return;
  const Index classes = centres / options.sub_centers;
  Require(options.k <= classes, "k must be at most the number of classes, ", classes, ", got ",
          options.k);
}

void InferTypes(Types& types, const Options& options) {
  InferMatrixTypes(types, options);
  types.out[kClasses].Is(DType::kInt32);
}

template <class Xpu, class T>
void Search(const Call<Xpu, T>& call, const Options& options) {
  Launch<TopClasses>(call, [&](auto& job) {
    FillMatrices(job, call, WithDevicesPrecision<Xpu>(options, false));
    job.top = OutputsOf(call, options.k);
  });
}

Operator<Options> Searching(Operator<Options> op) {
  return WithPrecision(WithMatrices(op))
      .Option("k", &Options::k, "How many.", AtLeast(1))
      .Outputs({"cosines", "classes"})
      .VisibleOutputs([](const Options&) { return 2; })
      .Infer(InferShapes, InferTypes)
      .Forward([](const auto& call, const Options& options) { Search(call, options); })
      .WithoutGradient();
}

OperatorSpec TopClassesOperator() {
  return Searching(
      {"mxop_top_classes",
       R"(Each row's k highest cosines with the classes, in descending order, and those classes.

Of equal ones the lowest class comes first. A row with a NaN cosine gets NaN and -1 throughout.)"});
}
MXOP_REGISTER(TopClassesOperator);

OperatorSpec TopOfShardOperator() {
  return AsShard(Searching(
      {"_mxop_top_classes", "The same for a shard. Places beyond its classes hold -2 and -1."}));
}
MXOP_REGISTER(TopOfShardOperator);

void InferMergeShapes(Shapes& shapes, const NoOptions&) {
  Dim shards{"shards"}, batch{"batch"}, k{"k"};
  InBothDirections([&] {
    for (ShapeSlot& input : shapes.in) input.Is({&shards, &batch, &k});
    for (ShapeSlot& output : shapes.out) output.Is({&batch, &k});
  });
  Require(k.size != 0, "cosines must have at least one column, got none");
}

void InferMergeTypes(Types& types, const NoOptions&) {
  types.in[kCosines].IsOneOf(kFloatTypes);
  types.out[kCosines].IsSameAs(types.in[kCosines]);
  types.in[kClasses].Is(DType::kInt32);
  types.out[kClasses].Is(DType::kInt32);
}

OperatorSpec MergeTopClassesOperator() {
  return Operator("_mxop_merge_top_classes", "The result of _mxop_top_classes over all shards.")
      .Input("cosines", "Each shard's, of shape (shards, batch, k).")
      .Input("classes", "Likewise.")
      .Outputs({"best_cosines", "best_classes"})
      .VisibleOutputs([](const NoOptions&) { return 2; })
      .Infer(InferMergeShapes, InferMergeTypes)
      .Forward([](const auto& call, const NoOptions&) {
        Launch<MergeTopClasses>(call, [&](auto& job) {
          job.cosines = call.in[kCosines];
          job.classes = call.in[kClasses];
          job.top = OutputsOf(call, call.in[kCosines].shape.back());
        });
      })
      .WithoutGradient();
}
MXOP_REGISTER(MergeTopClassesOperator);

}  // namespace
}  // namespace mxop
