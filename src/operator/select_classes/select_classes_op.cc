// Chooses the classes that one step of Partial FC uses, for gluon/centres/sampling.py.
//
// It runs on the CPU whatever device trains: it reads a batch's labels and writes indices, and its
// random draws depend on each other.
#include <algorithm>
#include <vector>

#include "definition/operator.h"
#include "operator/select_classes/select_classes.h"

namespace mxop {
namespace {

struct Options {
  Index total_classes = 0;
  Index first_class = 0, num_classes = 0;  // The part of them that this weight holds.
  Index count = 0;
  Index sub_centers = 1;
  Index ignore_label = -1;
};

enum Inputs { kLabel, kSeed };
enum Outputs { kRows, kLocalLabel };

void InferShapes(Shapes& shapes, const Options& options) {
  Require(options.count <= options.num_classes &&
              options.first_class <= options.total_classes - options.num_classes,
          "count must be at most num_classes, and these must lie within total_classes, got ",
          options.count, " of ", options.num_classes, " from ", options.first_class, " in ",
          options.total_classes);
  Dim batch{"batch"};
  shapes.in[kLabel].Is({&batch});
  shapes.in[kSeed].Is(Shape{1});
  shapes.out[kLocalLabel].Is({&batch});
  shapes.out[kRows].Is(Shape{ElementCount({options.count, options.sub_centers})});
}

void InferTypes(Types& types, const Options&) {
  types.in[kLabel].IsOneOf(kLabelTypes);
  types.in[kSeed].Is(DType::kInt64);
  for (TypeSlot& output : types.out) output.Is(DType::kInt32);
}

const auto kForward = [](const UntypedCall& call, const Options& options) {
  Require(call.device.stream == nullptr, "label must be on the CPU, got a GPU");
  const Labels labels = call.in[kLabel];
  const Index batch = call.in[kLabel].shape[0], centres = options.sub_centers;
  RequireLabelTypeFits(labels.type, options.total_classes);
  Require(ElementCount({options.num_classes, centres}) < INT32_MAX,
          "num_classes * sub_centers must be below 2^31, got ", options.num_classes, " * ",
          centres);

  std::vector<Index> local(batch);
  Classes positives;
  for (Index n = 0; n < batch; ++n) {
    const bool ignored = labels[n] == static_cast<double>(options.ignore_label);
    if (!ignored && !IsClass(labels[n], options.total_classes)) {
      FailBadLabel(labels[n], n, options.total_classes, options.ignore_label);
    }
    const Index c = ignored ? 0 : static_cast<Index>(labels[n]) - options.first_class;
    local[n] = ignored ? kIgnored : c < 0 ? options.num_classes : std::min(c, options.num_classes);
    if (!ignored && local[n] < options.num_classes) positives.push_back(c);
  }
  std::sort(positives.begin(), positives.end());
  positives.erase(std::unique(positives.begin(), positives.end()), positives.end());
  Require(static_cast<Index>(positives.size()) <= options.count, "count must cover the batch's ",
          positives.size(), " classes, got ", options.count);
  const Classes chosen = ChooseClasses(positives, options.num_classes, options.count,
                                       *static_cast<const std::int64_t*>(call.in[kSeed].data));

  const Result<cpu, 1, std::int32_t> rows = call.out[kRows], local_label = call.out[kLocalLabel];
  Index next = 0;
  for (const Index c : chosen) {
    for (Index i = 0; i < centres; ++i) rows.Put(next++, c * centres + i);
  }
  for (Index n = 0; n < batch; ++n) {
    const Index place = std::lower_bound(chosen.begin(), chosen.end(), local[n]) - chosen.begin();
    local_label.Put(n, local[n] == kIgnored ? kIgnored : place);
  }
};

OperatorSpec SelectClasses() {
  return Operator<Options>("_mxop_select_classes", R"(Chooses classes: all of a batch, and others.

Returns the weight's rows for them, in ascending order, and each label's place among them:
-1 if it is ignored, and one past the last if it belongs to another weight.)")
      .Input("label", "The class of each row, of shape (batch,).")
      .Input("seed", "One int64.")
      .Outputs({"rows", "local_label"})
      .VisibleOutputs([](const Options&) { return 2; })
      .RequiredOption("total_classes", &Options::total_classes, "Labels are below this.",
                      AtLeast(1))
      .RequiredOption("num_classes", &Options::num_classes, "Those of this weight.", AtLeast(1))
      .RequiredOption("count", &Options::count, "How many to choose.", AtLeast(1))
      .Option("first_class", &Options::first_class, "The first of this weight.", AtLeast(0))
      .Option("sub_centers", &Options::sub_centers, "The rows for each class.", AtLeast(1))
      .Option("ignore_label", &Options::ignore_label, "This label has no class.")
      .Infer(InferShapes, InferTypes)
      .Forward(kForward);
}
MXOP_REGISTER(SelectClasses);

}  // namespace
}  // namespace mxop
