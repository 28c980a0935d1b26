// The second order of linear functions. J is f itself, so dy gets f(h), and nothing else a
// gradient.
#include <numeric>

#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

// Picks f's inputs from h, which has no numbers here, and from those of the backward operator.
using Operands = Terms (*)(const Terms& h, const Terms& in);
Terms OnlyH(const Terms& h, const Terms&) { return h; }

Terms FilledH(const Backward& b) {
  Terms h = b.h;
  for (std::size_t i = 0; i < h.size(); ++i) {
    if (h[i].is(0)) h[i] = Zeros(b.call, b.call.out_info[i]);
  }
  return h;
}

Terms ApplyToH(const Backward& b, const std::string& f, Operands operands = OnlyH,
               const Attributes& changes = {}) {
  return {Apply(f, operands(FilledH(b), b.in), b.OptionsWith(changes), b.in[0].info())};
}

void Linear(const std::string& backward, const std::string& f, Operands operands = OnlyH,
            const Attributes& changes = {}) {
  AddRule({backward}, [=](const Backward& b) { return ApplyToH(b, f, operands, changes); });
}

// The ways of mx.np to join arrays are a concatenation of parts that have the result's axes. Its
// own operators would reshape the nodes that make the parts, in their shape inference.
Terms Join(const Backward& b, Index axis) {
  const ArrayInfo& whole = b.in[0].info();
  axis = whole.shape.size() == 1 ? 0 : FromStart(axis, whole.shape);
  const Index across = std::max<Index>(ElementCount(Without(whole.shape, {axis})), 1);
  Terms parts = FilledH(b);
  for (Term& part : parts) {
    Shape shape = whole.shape;
    shape[axis] = ElementCount(part.shape()) / across;
    part = Reshape(part, shape);
  }
  const Attributes options = {{"num_args", Text(parts.size())}, {"axis", Text(axis)}};
  return {Apply("_npi_concatenate", parts, options, whole)};
}

// The next three spell f out, since MXNet's own operator makes a state.

// There is one dy for each part.
Terms Split(const Backward& b) {
  const Term& h = b.h[0];
  const Index axis = FromStart(b.Integers("axis", {1})[0], h.shape());
  Terms parts;
  Index begin = 0;
  for (const Term& dy : b.in) {
    const Index size = b.Flag("squeeze_axis") ? 1 : dy.shape()[axis];
    parts.push_back(Slice(h, axis, std::exchange(begin, begin + size), size));
  }
  return parts;
}

Terms SwapAxes(const Backward& b) {
  Shape order(b.h[0].shape().size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[FromStart(b.Integers("dim1", {0})[0], order)],
            order[FromStart(b.Integers("dim2", {0})[0], order)]);
  return {Apply("transpose", b.h, {{"axes", ToText(order)}}, b.in[0].info())};
}

Terms Pad(const Backward& b) {
  const std::string mode = b.String("mode");
  const std::vector<Index> widths = b.Integers("pad_width");
  Term h = b.h[0];
  for (std::size_t axis = 0; axis < h.shape().size(); ++axis) {
    const auto border = [&](Index width, Index edge, Index mirrored) {
      ArrayInfo info = h.info();
      info.shape[axis] = width;
      if (mode == "constant") return Zeros(b.call, info);
      if (mode == "edge") return Cast(Fit(Slice(h, axis, edge, 1), info.shape), info.type);
      return Apply("reverse", {Slice(h, axis, mirrored, width)}, {{"axis", Text(axis)}}, info);
    };
    const Index before = widths[2 * axis], after = widths[2 * axis + 1], last = h.shape()[axis] - 1;
    if (before + after == 0) continue;
    Terms parts = {h};
    if (before > 0) parts.insert(parts.begin(), border(before, 0, 1));
    if (after > 0) parts.push_back(border(after, last, last - after));
    ArrayInfo info = h.info();
    info.shape[axis] += before + after;
    h = Apply("Concat", parts, {{"num_args", Text(parts.size())}, {"dim", Text(axis)}}, info);
  }
  return {h};
}

}  // namespace

void AddLinearRules() {
  // These change only the shape or the type, which every gradient is given in the end.
  AddRule({"_backward_reshape", "_backward_copy", "_backward_squeeze", "_backward_cast",
           "_backward_amp_cast", "_backward_amp_multicast"},
          [](const Backward& b) { return b.h; });
  AddRule({"_broadcast_backward", "_backward_np_broadcast_to"},
          [](const Backward& b) { return Terms{Fit(b.h[0], b.in[0].shape())}; });
  AddRule({"_backward_SliceChannel", "_split_v2_backward"}, Split);
  AddRule({"_backward_SwapAxis"}, SwapAxes);
  AddRule({"_backward_Pad"}, Pad);
  AddRule({"_backward_np_concat"},
          [](const Backward& b) { return Join(b, b.Integers("axis", {0})[0]); });
  AddRule({"_backward_np_vstack"}, [](const Backward& b) { return Join(b, 0); });
  AddRule({"_backward_np_hstack", "_backward_np_column_stack"},
          [](const Backward& b) { return Join(b, 1); });
  AddRule({"_backward_np_dstack"}, [](const Backward& b) { return Join(b, 2); });

  Linear("_backward_mul_scalar", "_mul_scalar");
  Linear("_backward_div_scalar", "_div_scalar");
  Linear("_backward_sum", "sum");
  Linear("_backward_mean", "mean");
  Linear("_backward_np_sum", "_np_sum");
  Linear("_backward_np_mean", "_npi_mean");
  Linear("_backward_np_cumsum", "_np_cumsum");
  Linear("_backward_np_trace", "_np_trace");
  Linear("_backward_slice", "slice");
  Linear("_backward_slice_axis", "slice_axis");
  Linear("_backward_reverse", "reverse");
  Linear("_backward_tile", "tile");
  Linear("_backward_repeat", "repeat");
  Linear("_backward_Concat", "Concat");
  Linear("_backward_npi_flip", "_npi_flip");
  Linear("_backward_stack", "stack");
  Linear("_backward_contrib_AdaptiveAvgPooling2D", "_contrib_AdaptiveAvgPooling2D");
  Linear("_backward_slice_like", "slice_like",
         [](const Terms& h, const Terms& in) { return Terms{h[0], in[0]}; });

  // The second input holds indices or a condition.
  const Operands indexed = [](const Terms& h, const Terms& in) { return Terms{h[0], in[1]}; };
  Linear("_backward_pick", "pick", indexed);
  Linear("_backward_take", "take", indexed);
  Linear("_backward_Embedding", "Embedding",
         [](const Terms& h, const Terms& in) { return Terms{in[1], h[1]}; });
  const Operands choices = [](const Terms& h, const Terms& in) {
    Terms operands = h;
    operands.insert(operands.begin(), in[1]);
    return operands;
  };
  Linear("_backward_where", "where", choices);
  Linear("_backward_np_where", "_npi_where", choices);
  // It is in truth the backward operator of the other side: see MendFirstGradients.
  Linear("_backward_np_where_lscalar", "_npi_where_rscalar", choices, {{"scalar", "0"}});

  AddRule({"_backward_UpSampling"}, [](const Backward& b) {
    Require(b.String("sample_type") == "nearest", "a second order needs sample_type=nearest, got ",
            b.String("sample_type"));
    return ApplyToH(b, "UpSampling");
  });
  AddRule({"_backward_contrib_BilinearResize2D"}, [](const Backward& b) {
    Require(b.String("mode") != "like", "there is no second order with mode=like");
    return ApplyToH(b, "_contrib_BilinearResize2D");
  });
}

}  // namespace mxop::second_order
