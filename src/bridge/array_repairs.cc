// The kernels of reductions, products and the like that MXNet 1.9 gets wrong for some
// values, shapes or requests.
#include <algorithm>

#include "bridge/abi.h"
#include "bridge/recorded_gradients.h"
#include "bridge/repairs.h"
#include "bridge/stock_kernels.h"

namespace mxop {
namespace {

using mxnet::TBlob;

// A GPU's values cannot be seen without waiting for them.
bool MayHoldZero(const StockCall& call, const TBlob& array) {
  if (!call.is_on_cpu()) return array.Size() > 0;
  MSHADOW_TYPE_SWITCH(array.type_flag_, T, {
    const T* values = static_cast<const T*>(array.dptr_);
    return std::any_of(values, values + array.Size(), [](T value) { return value == T(0); });
  });
  return false;
}

// dx = dy x / y is NaN where the norm y is zero. That is the norm's minimum, so zero serves as its
// gradient, which any other y gives. `y_place` is y's among the inputs.
void GiveNormAGradientAtZero(const char* backward, std::size_t y_place) {
  WrapKernels(backward, [y_place](StockCall& call) {
    const TBlob& y = call.in[y_place];
    if (!MayHoldZero(call, y)) return call.Original();
    const TBlob flat = y.reshape(mxnet::TShape(1, y.Size()));  // `where` takes at most five axes.
    Blobs in = call.in;
    in[y_place] =
        call.Apply("_npi_where_rscalar", {{"scalar", "1"}}, {flat, flat}, flat).reshape(y.shape_);
    call.Original(in, call.requests, call.out);
  });
}

// dx = dy y / x is NaN for a factor that is zero. With ones in the place of the zeros it is the
// product of the other factors that are not zero, which is right wherever no other one is.
void GiveProductAGradientAtZero(const std::string& product, const std::string& backward,
                                const std::string& sum, const std::string& spread) {
  abi::SetCallback<mxnet::FResourceRequest>(  // The reductions need it.
      *nnvm::Op::Get(backward), "FResourceRequest", [](const nnvm::NodeAttrs&) {
        return std::vector<mxnet::ResourceRequest>{mxnet::ResourceRequest::kTempSpace};
      });
  WrapKernels(backward, [=](StockCall& call) {
    const TBlob &dy = call.in[0], &x = call.in[1], &y = call.in[2];
    if (x.Size() == 0 || !MayHoldZero(call, y)) return call.Original();
    const Attributes axes = abi::Items(abi::View(call.attrs).dict);
    const TBlob is_zero = call.Apply("_equal_scalar", {{"scalar", "0"}}, {x}, x);
    const TBlob factors = call.Apply("elemwise_add", {}, {x, is_zero}, x);
    const TBlob dx = call.NewLike(x);
    call.Original({dy, factors, call.Apply(product, axes, {factors}, y)}, {mxnet::kWriteTo}, {dx});
    const TBlob zeros = call.Apply(spread, axes, {call.Apply(sum, axes, {is_zero}, y)}, x);
    const TBlob no_other_is_zero = call.Apply("_equal", {}, {zeros, is_zero}, x);
    call.Run("elemwise_mul", {}, {dx, no_other_is_zero}, call.requests, call.out);
  });
}

// Whether `a` is broadcast against `b` along a batch axis that has a longer one of a's before it.
bool IsBroadcastInside(const mxnet::TShape& a, const mxnet::TShape& b) {
  bool is_broadcast = false;
  for (int i = 3; i <= a.ndim(); ++i) {
    const bool is_one = a[a.ndim() - i] == 1;
    if (is_broadcast && !is_one) return true;
    is_broadcast |= is_one && i <= b.ndim() && b[b.ndim() - i] != 1;
  }
  return false;
}

// np.matmul sums its gradient over the leading axes, whichever ones an operand was broadcast along.
void SumMatmulOverItsBroadcastAxes() {
  WrapKernels("_backward_np_matmul", [](StockCall& call) {
    const mxnet::TShape &a = call.in[1].shape_, &b = call.in[2].shape_;
    if (!IsBroadcastInside(a, b) && !IsBroadcastInside(b, a)) return call.Original();
    call.Run("_backward_mxop_matmul", {}, call.in, call.requests, call.out);
  });
}

// In a graph that does not use the eigenvalues, MXNet leaves the eigenvectors unwritten too.
void ComputeEigenvectorsAlone(StockCall& call) {
  if (call.requests[0] != mxnet::kNullOp) return call.Original();
  call.Original(call.in, {mxnet::kWriteTo, call.requests[1]},
                {call.NewLike(call.out[0]), call.out[1]});
}

// `sum` fails on an empty array, which the second derivative of a squared norm may give it.
void SumEmptyArrays(StockCall& call) {
  if (call.in[0].Size() > 0) return call.Original();
  if (call.out[0].Size() > 0) call.Run("zeros_like", {}, call.out, call.requests, call.out);
}

// Lets a kernel write into a new array what it was asked to add, and then adds that.
void AddThroughNewArrays(StockCall& call) {
  if (std::count(call.requests.begin(), call.requests.end(), mxnet::kAddTo) == 0) {
    return call.Original();
  }
  Requests requests = call.requests;
  Blobs out = call.out;
  for (std::size_t i = 0; i < out.size(); ++i) {
    if (requests[i] != mxnet::kAddTo || out[i].Size() == 0) continue;
    requests[i] = mxnet::kWriteTo;
    out[i] = call.NewLike(out[i]);
  }
  call.Original(call.in, requests, out);
  for (std::size_t i = 0; i < out.size(); ++i) {
    if (requests[i] != call.requests[i]) {
      call.Run("_copy", {}, {out[i]}, {mxnet::kAddTo}, {call.out[i]});
    }
  }
}

// With grad_req="add", these overwrite the gradient, scale it, or add stale memory to it.
void MendAccumulation() {
  for (const char* op : {"_backward_SoftmaxOutput", "_backward_clip", "_backward_np_where_lscalar",
                         "_npi_hsplit_backward", "_backward_mean", "_backward_moments",
                         "_backward_np_cumsum", "_backward_np_mean", "_backward_np_trace",
                         "_backward_np_where", "_backward_npi_diff", "_backward_npi_flip",
                         "_backward_npi_norm", "_backward_npi_solve", "_backward_npi_tensordot",
                         "_backward_reverse", "_np_moveaxis", "_npi_rot90", "_split_v2_backward"}) {
    WrapKernels(op, AddThroughNewArrays);
  }
  for (const nnvm::Op* op : dmlc::Registry<nnvm::Op>::List()) {  // They share the faulty code.
    if (op->name.rfind("_backward_linalg_", 0) == 0) WrapKernels(op->name, AddThroughNewArrays);
  }
  // These have no such kernel to wrap. _copyto is behind astype and as_in_context.
  for (const char* op : {"_copyto", "_contrib_boolean_mask", "Crop", "SpatialTransformer"}) {
    AddGradientSeparately(op);
  }
}

}  // namespace

void RepairArrayOperators() {
  GiveNormAGradientAtZero("_backward_norm", 2);
  GiveNormAGradientAtZero("_backward_npi_norm", 5);
  GiveProductAGradientAtZero("prod", "_backward_prod", "sum", "_backward_sum");
  GiveProductAGradientAtZero("nanprod", "_backward_nanprod", "sum", "_backward_sum");
  GiveProductAGradientAtZero("_np_prod", "_backward_np_prod", "_np_sum", "_backward_np_sum");
  SumMatmulOverItsBroadcastAxes();
  MendAccumulation();
  WrapKernels("sum", SumEmptyArrays);
  WrapKernels("_npi_eigh", ComputeEigenvectorsAlone);
}

}  // namespace mxop
