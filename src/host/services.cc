#include "host/services.h"

#include <dmlc/logging.h>
#include <mxnet/c_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "host/call.h"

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
namespace {

void* GetSpace(const mxnet::Resource& resource, std::size_t bytes) {
#if MXNET_MAJOR >= 2
  return resource.get_space_internal(bytes, "mxop_ext");
#else
  return resource.get_space_internal(bytes);
#endif
}

// To grow its temporary space, MXNet frees the old block and then allocates. If that fails it keeps
// the freed pointer, which a later operator would write to or free again.
void ForgetFreedSpace(const mxnet::Resource& resource) {
  struct SpaceAllocator {  // The first members of the one in MXNet's src/resource.cc.
    mxnet::Context device;
    void* block;
    std::size_t bytes;
  };
  auto& allocator = *static_cast<SpaceAllocator*>(resource.ptr_);
  // Asked for nothing, MXNet returns the pointer that it holds, which confirms the layout.
  if (allocator.block != GetSpace(resource, 0)) return;
  allocator.block = nullptr;
  allocator.bytes = 0;
}

}  // namespace

int HostThreadCount() {
  return std::max(1, mxnet::engine::OpenMP::Get()->GetRecommendedOMPThreadCount(true));
}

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

bool EmulatesGpu() {
#ifdef MXOP_CUDA_EMULATOR
  static const bool emulates = std::getenv("MXOP_EMULATE_GPU") != nullptr;
  return emulates;
#else
  return false;
#endif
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

void* HostWorkspace::Allocate(std::size_t bytes) const {
  try {
    return GetSpace(*resource_, bytes);
  } catch (const std::exception&) {
    ForgetFreedSpace(*resource_);
    Fail("the scratch space must fit into the device's free memory, got ", CeilDiv(bytes, 1 << 20),
         " MiB for these shapes");
  }
}

void* HostWorkspace::operator()(std::size_t bytes) {
  constexpr std::size_t kAlignment = 64;  // A build of MXNet without oneDNN aligns to 16 only.
  Release();
  std::size_t space = bytes + kAlignment;
  void* memory = Allocate(space);
  if (!on_gpu_) AdviseHugePages(memory, space);
  memory_ = std::align(kAlignment, bytes, memory, space);
  bytes_ = bytes;
  return memory_;
}

void HostWorkspace::Release() {
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(memory_, bytes_);  // See CarveWorkspace.
#endif
}

}  // namespace mxop
