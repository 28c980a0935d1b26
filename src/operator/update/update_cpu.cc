#include "operator/update/update.h"

#include "kernel/cpu/exp.h"
#include "kernel/cpu/threads.h"

namespace mxop::MXOP_TARGET {
namespace {

// Calls update(weight, grad, first, count) for each vector, which returns the new weight.
template <class T, class Update>
void ForEachWeight(const UpdateWeight<cpu, T>& job, const Device& device, const Update& update) {
  const Index size = job.weight.size(0);
  const int threads = ThreadsFor(device.threads, size, size);
  Parallel(threads, [&](int thread) {
    // Most of the centres' gradient is tiny, and its squares are denormal.
    [[maybe_unused]] const FlushDenormals flush;
    constexpr Index kWholeCacheLines = 16;
    const Range share = Share(size, thread, threads, kWholeCacheLines);
    T *weight = job.weight.dptr_, *grad = job.grad.dptr_;
    // Last piece first: the norm's pass has left the gradient's end in the cache.
    constexpr Index kPiece = 1 << 16;
    for (Index piece = CeilDiv(share.size(), kPiece) - 1; piece >= 0; --piece) {
      const Index first = share.begin + piece * kPiece;
      const Index length = std::min(kPiece, share.end - first);
      ForEachVector<T>(length, [=](Index i, Index count) MXOP_INLINE_LAMBDA {
        i += first;
        Store(weight + i, update(Load(weight + i, count), Load(grad + i, count), i, count), count);
      });
    }
  });
}

template <class T>
void Run(const UpdateWeight<cpu, T>& job, const Device& device) {
  using V = Vec<T>;
  const UpdateOptions& options = job.options;
  const T lr = options.lr, wd = options.wd, rescale = options.rescale_grad;
  const T momentum = options.momentum.value_or(0), beta2 = options.beta2.value_or(0);
  const T epsilon = options.epsilon, limit = options.clip_gradient.value_or(INFINITY);
  T *means = job.mean.dptr_, *variances = job.variance.dptr_;
  const auto clip = [=](V g) { return -Max(Splat(-limit), -Max(Splat(-limit), g)); };
  // SGD adds the weight decay after clipping, and Adam before.
  const auto descent = [=](V w, V g) { return lr * wd * w + lr * clip(rescale * g); };
  if (options.beta2) {
    ForEachWeight(job, device, [=](V w, V g, Index i, Index count) MXOP_INLINE_LAMBDA {
      g = clip(rescale * g + wd * w);
      const V mean = momentum * Load(means + i, count) + (1 - momentum) * g;
      const V variance = beta2 * Load(variances + i, count) + (1 - beta2) * (g * g);
      Store(means + i, mean, count);
      Store(variances + i, variance, count);
      return w - lr * mean / (Sqrt(variance) + epsilon);
    });
  } else if (options.momentum) {
    ForEachWeight(job, device, [=](V w, V g, Index i, Index count) MXOP_INLINE_LAMBDA {
      const V velocity = momentum * Load(means + i, count) - descent(w, g);
      Store(means + i, velocity, count);
      return w + velocity;
    });
  } else {
    ForEachWeight(job, device,
                  [=](V w, V g, Index, Index) MXOP_INLINE_LAMBDA { return w - descent(w, g); });
  }
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(UpdateWeight)
