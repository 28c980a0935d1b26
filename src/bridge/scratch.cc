#include "bridge/scratch.h"

#include <mxnet/storage.h>

#include <map>
#include <memory>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "bridge/services.h"
#include "kernel/error.h"
#include "kernel/matrix.h"

namespace mxop {
namespace {

// Memory from MXNet's allocator, which empties its pool on a GPU before it gives up.
class Block {
 public:
  Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  // MXNet ends its threads at each fork, and before it shuts its allocator down.
  ~Block() { mxnet::Storage::Get()->Free(handle_); }

  void* AtLeast(std::size_t bytes, mxnet::Context device) {
    if (bytes <= handle_.size) return handle_.dptr;
    // Not into the pool, which hands out only equal sizes. This waits for a GPU's running kernels.
    mxnet::Storage::Get()->DirectFree(std::exchange(handle_, {}));
    try {
      handle_ = mxnet::Storage::Get()->Alloc(bytes, device);
    } catch (const std::exception&) {
      Fail("the scratch space must fit into the device's free memory, got ",
           CeilDiv(bytes, 1 << 20), " MiB for these shapes");
    }
    if (device.dev_mask() == mshadow::cpu::kDevMask) AdviseHugePages(handle_.dptr, bytes);
    return handle_.dptr;
  }

 private:
  mxnet::Storage::Handle handle_;
};

}  // namespace

void* HostScratch::operator()(std::size_t bytes) {
  constexpr std::size_t kAlignment = 64;  // A build of MXNet without oneDNN aligns to 16 only.
  thread_local std::map<std::pair<mxnet::Context, Use>, Block> blocks;
  Release();
  // Arrays in shared or pinned memory are computed on by the plain CPU.
  const mxnet::Context device =
      device_.dev_mask() == mshadow::cpu::kDevMask ? mxnet::Context::CPU() : device_;
  std::size_t space = bytes + kAlignment;
  void* memory = blocks[{device, use_}].AtLeast(space, device);
  memory_ = std::align(kAlignment, bytes, memory, space);
  bytes_ = bytes;
  return memory_;
}

void HostScratch::Release() {
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(memory_, bytes_);  // See CarveWorkspace.
#endif
  bytes_ = 0;
}

}  // namespace mxop
