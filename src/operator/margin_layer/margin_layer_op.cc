#include <map>
#include <mutex>

#include "definition/operator.h"
#include "operator/margin_layer/beta_schedule.h"
#include "operator/margin_layer/margin_layer.h"

namespace mxop {
namespace {

struct LayerOptions {
  Index num_hidden = 0;
  Index verbose = 0;
  double eps = 1e-10;

  bool LogsAt(Index passes) const { return verbose != 0 && passes % verbose == 0; }
};

struct AmSoftmaxOptions : LayerOptions {
  double margin = 0.5;
  double s = 64;
};

struct LSoftmaxOptions : LayerOptions, BetaOptions {
  Index margin = 2;
  bool grad_norm = false;
};

enum Inputs { kData, kWeight, kLabel };
enum Outputs { kOutput, kSlopes };

template <class Options>
void InferShapes(Shapes& shapes, const Options& options) {
  if constexpr (std::is_same_v<Options, AmSoftmaxOptions>) RequireRadians("margin", options.margin);
  Dim batch{"batch"}, dim{"dim"}, classes{"num_hidden", options.num_hidden};
  InBothDirections([&] {
    shapes.in[kData].Is({&batch, &dim});
    shapes.in[kWeight].Is({&classes, &dim});
    shapes.in[kLabel].Is({&batch});
    shapes.out[kOutput].Is({&batch, &classes});
  });
  shapes.out[kSlopes].Is(Shape{batch.size, kLayerRowSize});
}

template <class Options>
void InferTypes(Types& types, const Options&) {
  TypeSlot& data = types.in[kData];
  data.IsOneOf(kFloatTypes);
  types.in[kWeight].IsSameAs(data);
  types.in[kLabel].IsOneOf(kLabelTypes);
  types.in[kLabel].DefaultsTo(data.type());
  types.out[kOutput].IsSameAs(data);
  types.out[kSlopes].Is(DType::kFloat64);
}

template <class Xpu, class T>
void Forward(const Call<Xpu, T>& call, const LayerMargin& margin) {
  if (call.training) RequireLabelTypeFits(call.in[kLabel].type, call.in[kWeight].shape[0]);
  Launch<MarginLayerForward>(call, [&](auto& job) {
    job.margin = margin;
    job.training = call.training;
    job.data = call.in[kData];
    job.weight = call.in[kWeight];
    job.label = call.in[kLabel];
    job.output = call.out[kOutput];
    job.slopes = call.out[kSlopes];
  });
}

template <class Xpu, class T>
void Backward(const Call<Xpu, T>& call) {
  Launch<MarginLayerBackward>(call, [&](auto& job) {
    job.output_grad = call.out_grad[kOutput];
    job.data = call.in[kData];
    job.weight = call.in[kWeight];
    job.label = LabelsIn<LayerRow>(call.out[kSlopes].data);
    job.slopes = call.out[kSlopes];
    job.data_grad = call.in_grad[kData];
    job.weight_grad = call.in_grad[kWeight];
  });
}

template <class Xpu, class T>
void LogGradientNorms(const Call<Xpu, T>& call, double eps) {
  for (const Inputs input : {kData, kWeight}) {
    if (call.in_grad[input].request == Request::kSkip) continue;
    double squares = 0;
    Launch<SumOfSquares>(call, [&](auto& job) {
      job.values = call.in_grad[input];
      job.sum = &squares;
    });
    Log(Text(input == kData ? "x" : "w", "_grad norm:", std::sqrt(squares + eps)));
  }
}

template <class Options, class RunForward, class RunBackward>
Operator<Options> Layer(const std::string& name, const std::string& doc, RunForward forward,
                        RunBackward backward) {
  return Operator<Options>(name, doc)
      .Input("data", "Embeddings, of shape (batch, dim).")
      .Input("weight", "Class centres, of shape (num_hidden, dim).")
      .Input("label", "The class of each row, of shape (batch,). Read in training mode only.")
      .Outputs({"output", "slopes"})
      .RequiredOption("num_hidden", &Options::num_hidden, "The number of classes.", AtLeast(1))
      .Infer(InferShapes<Options>, InferTypes<Options>)
      .Forward(forward)
      .Backward({OutGrad(kOutput), In(kData), In(kWeight), Out(kSlopes)},
                {InGrad(kData), InGrad(kWeight)}, backward);
}

template <class Options>
OperatorSpec WithLogging(Operator<Options> layer) {
  return layer
      .Option("verbose", &Options::verbose,
              "Logs the norms of both gradients every so many backward passes; 0 never does.",
              CountOrFlag())
      .Option("eps", &Options::eps, "Added under the root of the logged norms.", AtLeast(0));
}

// An imperative call leaves no node behind that could count, so a head is known by its shape.
Index CountBackwardPass(const Shape& weight_shape) {
  static std::mutex mutex;
  static std::map<Shape, Index> passes;
  const std::lock_guard lock(mutex);
  return ++passes[weight_shape];
}

OperatorSpec AmSoftmax() {
  using Options = AmSoftmaxOptions;
  const auto forward = [](const auto& call, const Options& options) {
    Forward(call, {LayerMargin::kAdditive, options.margin, options.s, 0});
  };
  const auto backward = [](const auto& call, const Options& options) {
    Backward(call);
    if (options.verbose != 0 && options.LogsAt(CountBackwardPass(call.in[kWeight].shape))) {
      LogGradientNorms(call, options.eps);
    }
  };
  return WithLogging(
      Layer<Options>("AmSoftmax", R"(A fully connected layer with ArcFace's angular margin.

Computes ``data * weight^T``. In training mode, a target logit ``z >= 0`` becomes
``s * cos(theta + margin)``, where ``cos(theta) = z / s``. Nothing is normalised: pass rows of
length ``s`` as data and rows of length 1 as weight.)",
                     forward, backward)
          .Option("margin", &Options::margin, "The angular margin, in radians.", AtLeast(0))
          .Option("s", &Options::s, "The length of the rows of data.", Above(0)));
}
MXOP_REGISTER(AmSoftmax);

OperatorSpec LSoftmax() {
  using Options = LSoftmaxOptions;
  const auto forward = [](const auto& call, const Options& options) {
    BetaSchedule& schedule = call.template state<BetaSchedule>();
    const bool is_mirror = call.mirroring == Mirroring::kIsMirror;
    const double beta = !call.training ? 0
                        : is_mirror    ? schedule.ForMirror()
                                       : schedule.ForForwardPass();
    Forward(call, {LayerMargin::kMultiplicative, static_cast<double>(options.margin), 0, beta});
  };
  const auto backward = [](const auto& call, const Options& options) {
    Backward(call);
    const BetaSchedule::Step step = call.template state<BetaSchedule>().AfterBackwardPass();
    if (!options.LogsAt(step.passes)) return;
    Log(Text("[", step.passes, "]current beta:", step.beta));
    LogGradientNorms(call, options.eps);
  };
  return WithLogging(
      Layer<Options>("LSoftmax", R"(A fully connected layer with a multiplicative angular margin.

Computes ``data * weight^T``. In training mode, the target logit ``z`` becomes
``(f + beta * z) / (1 + beta)``, where ``f = |x| |w| ((-1)^k cos(margin * theta) - 2 k)`` and
``k = floor(margin * theta / pi)``. The environment variable BETA overrides beta at each forward
pass. Otherwise GLOBAL_STEP starts its schedule at that step.)",
                     forward, backward)
          .Stateful<BetaSchedule>()
          .Option("margin", &Options::margin, "Multiplies the target's angle.", AtLeast(1))
          .Option("beta", &Options::beta, "The weight of the plain logit, at first.", AtLeast(0))
          .Option("beta_min", &Options::beta_min, "Where beta stops shrinking.", AtLeast(0))
          .Option("scale", &Options::scale, "Multiplies beta after each backward pass.",
                  Between(0, 1))
          .Option("grad_norm", &Options::grad_norm, "Has no effect. Old symbol files hold it."));
}
MXOP_REGISTER(LSoftmax);

}  // namespace
}  // namespace mxop
