#include "bridge/pass.h"

#include <algorithm>
#include <limits>

#include "bridge/abi.h"
#include "bridge/callbacks.h"
#include "bridge/scratch.h"
#include "bridge/services.h"

namespace mxop {
namespace {

// Marks a backward node that does not receive the gradient of output `index`.
std::string AbsentKey(std::size_t index) { return Text("__no_out_grad_", index, "__"); }

// MXNet's own representations of shapes and types, to and from ours.

std::optional<Shape> FromHost(const mxnet::TShape& shape) {
  if (!mxnet::ndim_is_known(shape)) return std::nullopt;
  return Shape(shape.begin(), shape.end());
}

DType FromHost(int type) { return static_cast<DType>(type); }

mxnet::TShape ToHost(const ShapeSlot& slot) {
  if (!slot.shape()) return {};
  const Shape& shape = *slot.shape();
  constexpr Index kLimit = std::numeric_limits<mshadow::index_t>::max();
  const auto too_large = [](Index size) { return size >= kLimit; };
  if (too_large(ElementCount(shape)) || std::any_of(shape.begin(), shape.end(), too_large)) {
    Fail(slot.name(), " must have fewer than ", kLimit, " elements (MXNet's limit), got ",
         ToText(shape));
  }
  mxnet::TShape result(shape.size(), -1);
  std::copy(shape.begin(), shape.end(), result.begin());
  return result;
}

int ToHost(const TypeSlot& slot) { return static_cast<int>(slot.type()); }

bool IsKnown(const mxnet::TShape& shape) { return mxnet::shape_is_known(shape); }
bool IsKnown(int type) { return type != -1; }

void Learn(ShapeSlot& slot, const mxnet::TShape& shape) {
  if (mxnet::ndim_is_known(shape)) slot.Is(*FromHost(shape));
}
void Learn(TypeSlot& slot, int type) { slot.Is(FromHost(type)); }

Request ToRequest(mxnet::OpReqType req) {
  if (req == mxnet::kNullOp) return Request::kSkip;
  return req == mxnet::kAddTo ? Request::kAdd : Request::kWrite;
}

// The place of `role` among `roles`.
std::optional<std::uint32_t> Find(const std::vector<Role>& roles, Role role) {
  for (std::uint32_t i = 0; i < roles.size(); ++i) {
    if (roles[i].kind == role.kind && roles[i].index == role.index) return i;
  }
  return std::nullopt;
}

std::size_t ByteSize(const mxnet::TBlob& blob) {
  return blob.Size() * mshadow::mshadow_sizeof(blob.type_flag_);
}

bool Overlap(const mxnet::TBlob& a, const mxnet::TBlob& b) {
  const auto a_begin = reinterpret_cast<std::uintptr_t>(a.dptr_);
  const auto b_begin = reinterpret_cast<std::uintptr_t>(b.dptr_);
  return std::max(a_begin, b_begin) < std::min(a_begin + ByteSize(a), b_begin + ByteSize(b));
}

// All of the CPU's contexts are one device.
std::string DeviceName(int mask, int id) {
  return mask == gpu::kDevMask ? Text("gpu(", id, ")") : "the CPU";
}

// MXNet names a mirror after its original.
const std::string kMirrorSuffix = "_mirror";

bool IsNamedLikeMirror(const std::string& name) {
  const std::size_t length = kMirrorSuffix.size();
  return name.size() > length && name.compare(name.size() - length, length, kMirrorSuffix) == 0;
}

// Whether the node is in the body of foreach, while_loop or cond.
bool IsInControlFlow(const nnvm::NodeAttrs& attrs) {
  const Attributes attributes = abi::Items(abi::View(attrs).dict);
  return std::any_of(attributes.begin(), attributes.end(),
                     [](const auto& item) { return item.first == "__subgraph_name__"; });
}

}  // namespace

Pass::Parsed Pass::Parse(const nnvm::NodeAttrs& attrs) const {
  const Attributes attributes = abi::Items(abi::View(attrs).dict);
  return WithRoles(ParseOptions(op_->options, op_->defaults, attributes), attributes);
}

Pass::Parsed Pass::WithRoles(std::any options, const Attributes& attributes) const {
  Parsed parsed{std::move(options), {}, {}};
  for (const Role role : pass_.reads) {
    const auto marks_absent = [&](const auto& item) { return item.first == AbsentKey(role.index); };
    if (role.optional && std::any_of(attributes.begin(), attributes.end(), marks_absent)) continue;
    if (op_->Has(role, parsed.options)) parsed.reads.push_back(role);
  }
  for (const Role role : pass_.writes) {
    if (op_->Has(role, parsed.options)) parsed.writes.push_back(role);
  }
  return parsed;
}

void Pass::ParseAttributes(nnvm::NodeAttrs* attrs) const {
  OnNode on_node{std::make_shared<const Parsed>(Parse(*attrs)), std::nullopt};
  if (op_->make_state) on_node.copy.emplace();
  abi::View(*attrs).parsed = std::move(on_node);
}

std::shared_ptr<const Pass::Parsed> Pass::ParsedOf(const nnvm::NodeAttrs& attrs) const {
  const dmlc::any& parsed = abi::View(attrs).parsed;
  // MXNet asks for the input names of a node in an old file before it runs the parser.
  if (parsed.empty()) return std::make_shared<const Parsed>(Parse(attrs));
  return dmlc::get<OnNode>(parsed).parsed;
}

std::uint32_t Pass::InputCount(const nnvm::NodeAttrs& attrs) const {
  return ParsedOf(attrs)->reads.size();
}

std::uint32_t Pass::OutputCount(const nnvm::NodeAttrs& attrs) const {
  return ParsedOf(attrs)->writes.size();
}

std::uint32_t Pass::VisibleOutputCount(const nnvm::NodeAttrs& attrs) const {
  return op_->visible_outputs(ParsedOf(attrs)->options);
}

std::vector<std::string> Pass::Names(const std::vector<Role>& roles) const {
  std::vector<std::string> names;
  for (const Role role : roles) {
    const bool gradient = role.kind == Role::kInGrad || role.kind == Role::kOutGrad;
    names.push_back(
        (role.on_input_side() ? op_->inputs[role.index].name : op_->outputs[role.index]) +
        (gradient ? "_grad" : ""));
  }
  return names;
}

std::vector<std::string> Pass::InputNames(const nnvm::NodeAttrs& attrs) const {
  return Names(ParsedOf(attrs)->reads);
}

std::vector<std::string> Pass::OutputNames(const nnvm::NodeAttrs& attrs) const {
  return Names(ParsedOf(attrs)->writes);
}

std::vector<std::uint32_t> Pass::MutatedInputs(const nnvm::NodeAttrs& attrs) const {
  // The backward pass of a loop counts on a gradient for every input of its body, and the body's
  // graph makes none for a mutated one. So a node in a body says nothing while those graphs are
  // built. It tells once it is set up to run, which is when the engine needs to know.
  const dmlc::any& on_node = abi::View(attrs).parsed;
  if (IsInControlFlow(attrs) &&
      (on_node.empty() || !dmlc::get<OnNode>(on_node).copy.value().is_set_up())) {
    return {};
  }
  const auto parsed = ParsedOf(attrs);
  std::vector<std::uint32_t> places;
  for (std::uint32_t i = 0; i < parsed->reads.size(); ++i) {
    if (op_->inputs[parsed->reads[i].index].is_auxiliary_state) places.push_back(i);
  }
  return places;
}

template <class Slot, class Raw>
bool Pass::Infer(const nnvm::NodeAttrs& attrs, std::vector<Raw>& in, std::vector<Raw>& out) const {
  const auto parsed = ParsedOf(attrs);
  Require(in.size() == parsed->reads.size(), "the node must have ", parsed->reads.size(),
          " inputs, got ", in.size());
  const auto for_each_array = [&](Slots<Slot>& slots, const auto& visit) {
    for (std::size_t i = 0; i < in.size(); ++i) visit(SlotOf(slots, parsed->reads[i]), in[i]);
    for (std::size_t i = 0; i < out.size(); ++i) visit(SlotOf(slots, parsed->writes.at(i)), out[i]);
  };

  Slots<Slot> inferred = op_->Infer<Slot>(parsed->options, [&](Slots<Slot>& slots) {
    for_each_array(slots, [](Slot& slot, Raw& raw) { Learn(slot, raw); });
  });
  bool complete = true;
  for_each_array(inferred, [&](Slot& slot, Raw& raw) {
    raw = ToHost(slot);
    complete = complete && IsKnown(raw);
  });
  return complete;
}

bool Pass::InferShapes(const nnvm::NodeAttrs& attrs, mxnet::ShapeVector* in,
                       mxnet::ShapeVector* out) const {
  return Infer<ShapeSlot>(attrs, *in, *out);
}

bool Pass::InferTypes(const nnvm::NodeAttrs& attrs, std::vector<int>* in,
                      std::vector<int>* out) const {
  return Infer<TypeSlot>(attrs, *in, *out);
}

void Pass::Compute(const nnvm::NodeAttrs& attrs, const mxnet::OpContext& context,
                   const std::vector<mxnet::TBlob>& in, const std::vector<mxnet::OpReqType>& req,
                   const std::vector<mxnet::TBlob>& out) const {
  // Only a call on arrays has no name. A graph under static_shape leaves need_grad uninitialised,
  // but every graph skips the outputs that no backward pass reads.
  const bool is_in_graph = !abi::View(attrs).name.empty();
  Run(*ParsedOf(attrs), nullptr, is_in_graph || context.need_grad, context, in, req, out);
}

mxnet::OpStatePtr Pass::CreateState(const nnvm::NodeAttrs& attrs, mxnet::Context device,
                                    const mxnet::ShapeVector&, const std::vector<int>&) const {
  const OnNode& node = dmlc::get<OnNode>(abi::View(attrs).parsed);
  const std::string& name = abi::View(attrs).name;
  const auto make = [&] {
    auto state = std::make_shared<SharedState>();
    state->operators_own = op_->make_state(node.parsed->options);
    state->variable = abi::NewVariable();
    state->node_name = name;
    return state;
  };
  const auto shared = node.copy->ChooseState({device.dev_type, device.dev_id}, make);
  const bool is_mirror = name == shared->node_name + kMirrorSuffix;
  if (is_mirror) shared->has_mirror = true;
  return abi::NewState(shared->variable.get(), State{node.parsed->options, shared, is_mirror});
}

void Pass::ComputeWithState(const mxnet::OpStatePtr& state, const mxnet::OpContext& context,
                            const std::vector<mxnet::TBlob>& in,
                            const std::vector<mxnet::OpReqType>& req,
                            const std::vector<mxnet::TBlob>& out) const {
  const State& own = state.get_state<State>();
  Run(WithRoles(own.options, {}), &own, true, context, in, req, out);
}

void Pass::RecheckShapes(const Parsed& parsed, const std::vector<mxnet::TBlob>& in) const {
  const auto escaped = [](const mxnet::TBlob& blob) {
    return blob.ndim() == 0 || blob.Size() == 0;
  };
  if (std::none_of(in.begin(), in.end(), escaped)) return;
  op_->Infer<ShapeSlot>(parsed.options, [&](Shapes& shapes) {
    for (std::size_t i = 0; i < in.size(); ++i)
      Learn(SlotOf(shapes, parsed.reads[i]), in[i].shape_);
  });
}

void Pass::RequireOneDevice(const Parsed& parsed, mxnet::Context device,
                            const std::vector<mxnet::TBlob>& in,
                            const std::vector<mxnet::OpReqType>& req,
                            const std::vector<mxnet::TBlob>& out) const {
  const auto is_there = [&](const mxnet::TBlob& blob) {
    return blob.dev_mask() == device.dev_mask() &&
           (blob.dev_mask() != gpu::kDevMask || blob.dev_id() == device.dev_id);
  };
  const auto require = [&](const mxnet::TBlob& blob, Role role) {
    if (blob.dptr_ == nullptr || is_there(blob)) return;
    // MXNet takes the first input's device, but for a backward pass that of the forward one.
    const auto model = std::find_if(in.begin(), in.end(), is_there);
    Fail(Names({role})[0], " must be on the device of ",
         model == in.end() ? "the operator" : Names(parsed.reads)[model - in.begin()], ", ",
         DeviceName(device.dev_mask(), device.dev_id), ", got ",
         DeviceName(blob.dev_mask(), blob.dev_id()), ". Move it with as_in_context");
  };
  for (std::size_t i = 0; i < in.size(); ++i) require(in[i], parsed.reads[i]);
  for (std::size_t i = 0; i < out.size(); ++i) {
    if (req[i] != mxnet::kNullOp) require(out[i], parsed.writes[i]);
  }
}

void Pass::Run(const Parsed& parsed, const State* state, bool may_be_recorded,
               const mxnet::OpContext& context, const std::vector<mxnet::TBlob>& in,
               const std::vector<mxnet::OpReqType>& req,
               const std::vector<mxnet::TBlob>& out) const {
  const bool on_gpu = context.run_ctx.ctx.dev_mask() == gpu::kDevMask;
  Require(!on_gpu || pass_.run_on_gpu,
          "the arrays must be on the CPU, since this build has no CUDA "
          "kernels, got gpu(",
          context.run_ctx.ctx.dev_id,
          "). To rebuild, run `pip install .` in the mxop_ext sources. It needs nvcc for them, and "
          "`python -m mxop_ext` says how to get one");
  RequireOneDevice(parsed, context.run_ctx.ctx, in, req, out);
  RecheckShapes(parsed, in);
  HostScratch workspace(context.run_ctx.ctx, HostScratch::kWorkspace);
  HostScratch temporaries(context.run_ctx.ctx, HostScratch::kTemporaries);
  const std::vector<Array> inputs(op_->inputs.size()), outputs(op_->outputs.size());
  UntypedCall call{inputs,
                   outputs,
                   inputs,
                   outputs,
                   context.is_train,
                   may_be_recorded,
                   {ChosenIsa(), HostThreadCount(), std::ref(workspace), context.run_ctx.ctx.dev_id,
                    on_gpu ? CudaStreamOf(context.run_ctx) : nullptr},
                   std::ref(temporaries)};
  if (state != nullptr) {
    call.untyped_state = state->shared->operators_own.get();
    if (state->shared->has_mirror) {
      call.mirroring = state->is_mirror ? Mirroring::kIsMirror : Mirroring::kHasMirror;
    }
  }
  const auto bind = [&](Role role, const mxnet::TBlob& blob, Request request) {
    call[role] = {blob.dptr_, FromHost(blob.shape_).value_or(Shape()), FromHost(blob.type_flag_),
                  request};
  };
  for (std::size_t i = 0; i < in.size(); ++i) bind(parsed.reads[i], in[i], Request::kSkip);
  for (std::size_t i = 0; i < out.size(); ++i) {
    bind(parsed.writes[i], out[i], ToRequest(req[i]));
    if (req[i] == mxnet::kNullOp) continue;
    // Kernels read their inputs while they write, so `out=` must not be one of them.
    const auto refuse = [&](const std::vector<Role>& roles, std::size_t other) {
      Fail(Names(parsed.writes)[i], " must have memory of its own, got that of ",
           Names(roles)[other]);
    };
    for (std::size_t j = 0; j < in.size(); ++j) {
      if (Overlap(out[i], in[j])) refuse(parsed.reads, j);
    }
    // The gradients of an array that is passed twice may well be added to one buffer.
    for (std::size_t j = 0; j < i && req[i] != mxnet::kAddTo; ++j) {
      if (req[j] != mxnet::kNullOp && Overlap(out[i], out[j])) refuse(parsed.writes, j);
    }
    if (!on_gpu) AdviseHugePages(out[i].dptr_, ByteSize(out[i]));
  }
  (on_gpu ? pass_.run_on_gpu : pass_.run_on_cpu)(call, parsed.options);
}

std::vector<Value> Pass::ApplyBackwardPass(Graph& graph, const std::any& options) const {
  const PassSpec& backward = *op_->backward;
  Attributes attributes = graph.attributes;
  std::vector<Value> inputs;
  for (const Role role : backward.reads) {
    if (!op_->Has(role, options)) continue;
    const std::vector<Value>* lists[] = {&graph.in, &graph.out, nullptr, &graph.out_grad};
    const Value& value = lists[role.kind]->at(role.index);
    if (role.optional && Graph::IsZeros(value)) {
      attributes.emplace_back(AbsentKey(role.index), "1");
    } else {
      inputs.push_back(value);
    }
  }
  const Value node = graph.Apply("_backward_" + op_->name, inputs, attributes);
  if (op_->make_state) {  // This is how MXNet finds the forward node's state.
    abi::View(*std::static_pointer_cast<nnvm::Node>(node.node))
        .control_deps.push_back(std::static_pointer_cast<nnvm::Node>(graph.out[0].node));
  }
  const std::vector<Role> writes = Pass(op_, backward).WithRoles(options, {}).writes;
  std::vector<Value> gradients(graph.in.size());
  for (std::size_t input = 0; input < graph.in.size(); ++input) {
    if (!op_->Has(In(input), options)) continue;
    const auto written = Find(writes, InGrad(input));
    gradients[input] = written ? Value{node.node, *written} : graph.ZerosLike(graph.in[input]);
  }
  return gradients;
}

std::vector<nnvm::NodeEntry> Pass::Gradient(const nnvm::ObjectPtr& node,
                                            const std::vector<nnvm::NodeEntry>& out_grads) const {
  abi::Node& view = abi::View(*node);
  // MXNet differentiates a mirror in its original's place, so this is where we get to see it.
  if (op_->mirror_reads_only_first_input && IsNamedLikeMirror(view.attrs.name)) {
    std::fill(view.inputs.begin() + 1, view.inputs.end(), view.inputs.front());
  }
  const auto parsed = ParsedOf(node->attrs);
  Graph graph;
  graph.name = view.attrs.name;
  graph.attributes = abi::Items(view.attrs.dict);
  for (std::uint32_t i = 0; i < parsed->writes.size(); ++i) graph.out.push_back({node, i});
  for (const nnvm::NodeEntry& entry : out_grads) graph.out_grad.push_back(ToValue(entry));

  // An absent gradient becomes zeros in the shape of its output, which the pass must also read.
  for (const Role role : pass_.reads) {
    if (!op_->Has(role, parsed->options)) {
      graph.in.emplace_back();
      continue;
    }
    const auto place = Find(parsed->reads, role);
    const Value input =
        ToValue(view.inputs.at(place ? *place : *Find(parsed->reads, Out(role.index))));
    graph.in.push_back(place ? input : graph.ZerosLike(input));
  }

  const std::vector<Value> gradients = pass_.gradient ? pass_.gradient(graph, parsed->options)
                                                      : ApplyBackwardPass(graph, parsed->options);
  std::vector<nnvm::NodeEntry> entries;
  for (std::size_t i = 0; i < pass_.reads.size(); ++i) {
    if (Find(parsed->reads, pass_.reads[i])) entries.push_back(ToEntry(gradients.at(i)));
  }
  return entries;
}

}  // namespace mxop
