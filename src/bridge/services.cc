#include "bridge/services.h"

#include <dmlc/logging.h>
#include <mxnet/c_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "definition/call.h"

// libmxnet exports this class but ships no header for it. Unlike omp_get_max_threads, it knows
// about reserved cores and about forked workers, in which OpenMP must not be used.
namespace mxnet::engine {
class __attribute__((visibility("default"))) OpenMP {
 public:
  static OpenMP* Get();
  int GetRecommendedOMPThreadCount(bool exclude_reserved) const;
};
}  // namespace mxnet::engine

namespace mxop {

int HostThreadCount() {
  return std::max(1, mxnet::engine::OpenMP::Get()->GetRecommendedOMPThreadCount(true));
}

std::string HostRelease() { return Text(MXNET_MAJOR, ".", MXNET_MINOR); }

bool HostHasFeature(const char* name) {
  const LibFeature* features = nullptr;
  std::size_t count = 0;
  MXLibInfoFeatures(&features, &count);
  return std::any_of(features, features + count, [&](const LibFeature& feature) {
    return feature.enabled && std::strcmp(feature.name, name) == 0;
  });
}

bool AutogradIsOn() {
  bool recording = false, training = false;
  MXAutogradIsRecording(&recording);
  MXAutogradIsTraining(&training);
  return recording || training;
}

// The later members of mshadow::Stream<gpu> move with MXNet's build flags, but the first does not.
void* CudaStreamOf(const mxnet::RunContext& context) {
  return context.stream == nullptr ? nullptr : *static_cast<void* const*>(context.stream);
}

bool NumpyShapesAreOn() {
  int mode = 0;
  MXIsNumpyShape(&mode);
  return mode != 0;
}

void Log(const std::string& message) { LOG(INFO) << message; }

void AdviseHugePages(void* memory, std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, memory, bytes) == nullptr) return;
  madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only advice: it may fail.
}

}  // namespace mxop
