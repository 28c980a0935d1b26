// What the definitions of the loss and of the operators around it have in common.
#pragma once

#include "definition/operator.h"
#include "operator/margin_softmax_loss/margin_softmax_loss.h"

namespace mxop {

// Each of these takes an Operator whose options are, or derive from, MarginSoftmaxOptions.

template <class Options>
Operator<Options> WithScale(Operator<Options> op) {
  constexpr double kLargestScale = 1e30;  // Logits and their gradients must fit float32.
  return op.Option("scale", &Options::scale, "Multiplies the cosines.",
                   AboveAndAtMost(0, kLargestScale));
}

// For what turns a row's sums into its loss.
template <class Options>
Operator<Options> WithMarginOptions(Operator<Options> op) {
  return op.Option("m1", &Options::m1, "Multiplies the target's angle.", Above(0))
      .Option("m2", &Options::m2, "Added to the target's angle, in radians.")
      .Option("m3", &Options::m3, "Subtracted from the target's cosine.")
      .Choice("fallback", &Options::fallback, {"monotone", "linear", "easy", "none", "clip"},
              "How the target's logit goes on where the margin would carry its angle past pi.")
      .Choice("margin_gradient", &Options::margin_gradient, {"exact", "straight"},
              "straight takes the margin for a constant shift of the target's cosine.")
      .Option("label_smoothing", &Options::label_smoothing,
              "The share of the target's probability that is spread over all classes.",
              Between(0, 1))
      .Option("use_sample_m2", &Options::use_sample_m2, "Whether the input sample_m2 is given.")
      .Option("use_sample_m3", &Options::use_sample_m3, "Whether the input sample_m3 is given.");
}

template <class Options>
Operator<Options> WithSampleMargins(Operator<Options> op) {
  return op
      .Input("sample_m2", "Added to m2 for each row, of shape (batch,).", &Options::use_sample_m2)
      .Input("sample_m3", "Added to m3 for each row, of shape (batch,).", &Options::use_sample_m3);
}

template <class Options>
Operator<Options> WithLabel(Operator<Options> op) {
  return op.Input("label", "The class of each row, of shape (batch,).")
      .Option("ignore_label", &Options::ignore_label, "Rows with this label have no loss.");
}

// The first two inputs.
enum MatrixInputs { kData, kWeight };

template <class Options>
Operator<Options> WithMatrices(Operator<Options> op) {
  return op.Input("data", "Embeddings, of shape (batch, dim).")
      .Input("weight", "Class centres, of shape (num_classes * sub_centers, dim).")
      .Option("num_classes", &Options::num_classes, "Lets a symbol infer the weight's shape.",
              AtLeast(1))
      .Option("sub_centers", &Options::sub_centers,
              "The number of adjacent rows of weight for each class. The nearest one counts.",
              Between(1, kMostSubCenters));
}

// In the order of the enumerators.
inline std::vector<std::string> PrecisionNames() {
  return {"float32", "bfloat16", "tf32", "float16", "int8"};
}

template <class Options>
Operator<Options> WithPrecision(Operator<Options> op) {
  return op.Choice("precision", &Options::precision, PrecisionNames(),
                   "What the operands of the matrix products are rounded to. Sums stay in float32. "
                   "A device without tensor cores for tf32 or float16 computes those in float32. "
                   "int8 lets the loss estimate its sum over the other classes in training.");
}

template <class Options>
Operator<Options> WithGradientSamples(Operator<Options> op) {
  return op.Option("gradient_samples", &Options::gradient_samples,
                   "In training mode, a row's softmax draws up to about this many classes for an "
                   "unbiased gradient. The loss stays exact. It needs a new seed at each step, "
                   "which mxop_ext.margin_softmax_loss draws.",
                   AtLeast(1));
}

// For a weight that may hold only some of the classes.
template <class Options>
Operator<Options> AsShard(Operator<Options> op) {
  return op.Default(&Options::is_shard, true)
      .Option("first_class", &Options::first_class, "The class of the weight's first row.",
              Between(0, INT32_MAX));
}

// Relates data and weight to the batch, and returns the weight's rows.
inline Index InferMatrixShapes(Shapes& shapes, const MarginSoftmaxOptions& options, Dim& batch) {
  Dim dim{"dim"};
  Dim centres{options.sub_centers == 1 ? "num_classes" : "num_classes * sub_centers",
              ElementCount({options.num_classes.value_or(kUnknownSize), options.sub_centers})};
  InBothDirections([&] {
    shapes.in[kData].Is({&batch, &dim});
    shapes.in[kWeight].Is({&centres, &dim});
  });
  if (centres.size == kUnknownSize) return centres.size;
  Require(centres.size % options.sub_centers == 0,
          "weight must have a multiple of sub_centers = ", options.sub_centers, " rows, got ",
          centres.size);
  const Index classes = centres.size / options.sub_centers;
  Require(!options.is_shard || classes <= INT32_MAX - options.first_class,
          "the classes must end below 2^31, got ", classes, " from ", options.first_class, " on");
  return centres.size;
}

// The first output has the type that the kernels compute in. Below float64, data and weight may
// differ: mixed precision narrows the first only.
inline void InferMatrixTypes(Types& types, const MarginSoftmaxOptions& options) {
  TypeSlot &data = types.in[kData], &weight = types.in[kWeight];
  for (const TypeSlot* matrix : {&data, &weight}) {
    matrix->IsOneOf({DType::kFloat16, DType::kBfloat16, DType::kFloat32, DType::kFloat64});
  }
  weight.DefaultsTo(data.type());
  data.DefaultsTo(weight.type());
  const bool wide = data.type() == DType::kFloat64;
  if (wide || weight.type() == DType::kFloat64) weight.IsSameAs(data);
  Require(!wide || options.precision == Precision::kFloat32,
          "precision must be 'float32', which rounds nothing, for float64 data, got '",
          PrecisionNames()[static_cast<int>(options.precision)], "'");
  if (data.type() != DType::kUnknown) types.out[0].Is(wide ? DType::kFloat64 : DType::kFloat32);
}

// int8 rounds nothing outside training. In it, a GPU takes float16, unless that could change a
// prediction.
template <class Xpu>
MarginSoftmaxOptions WithDevicesPrecision(MarginSoftmaxOptions options, bool trains) {
  if (options.precision != Precision::kInt8) return options;
  if (!trains) {
    options.precision = Precision::kFloat32;
  } else if (std::is_same_v<Xpu, gpu>) {
    options.precision = options.return_pred ? Precision::kFloat32 : Precision::kFloat16;
  }
  return options;
}

inline void FillMatrices(MarginSoftmaxInputs& job, const UntypedCall& call,
                         const MarginSoftmaxOptions& options) {
  job.options = options;
  job.data = call.in[kData];
  job.weight = call.in[kWeight];
}

}  // namespace mxop
