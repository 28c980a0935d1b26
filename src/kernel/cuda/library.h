// What the calls of cuBLAS and of cuSOLVER share: their handles, and their errors.
#pragma once

#include <map>
#include <mutex>

#include "kernel/cuda/runtime.h"

namespace mxop::cuda {

// One of the two. They have the same statuses under different numbers.
template <class Handle, class Status>
struct Library {
  const char* name;
  Status (*create)(Handle*);
  Status (*set_stream)(Handle, cudaStream_t);
  Status success, not_initialized, alloc_failed, arch_mismatch, execution_failed;

  void Check(Status status, const char* action) const {
    if (status != success) Fail(name, " failed while ", action, ": ", Explain(status));
  }

  // This thread's, on MXNet's stream. MXNet's own may belong to another major version.
  Handle HandleFor(const Device& device) const {
    thread_local Handles handles;
    Handle handle = handles.Find(device.ordinal);
    if (handle == nullptr) {
      Check(create(&handle), "starting");
      handles.own.emplace(device.ordinal, handle);
    }
    Check(set_stream(handle, StreamOf(device)), "selecting the stream");
    return handle;
  }

 private:
  std::string Explain(Status status) const {
    if (status == alloc_failed) {
      return "the GPU is out of memory. MXNet's pool may hold it all: call "
             "mx.gpu(i).empty_cache(), or raise MXNET_GPU_MEM_POOL_RESERVE";
    }
    if (status == not_initialized)
      return Text(Explain(alloc_failed), ". If memory is free, ", Explain(arch_mismatch));
    if (status == arch_mismatch)
      return Text("this ", name, " does not support the GPU or its driver", HowToRebuild());
    if (status == execution_failed)
      return "its kernel did not run, perhaps after an earlier fault on this GPU";
    return Text("it refused the call with status ", static_cast<int>(status));
  }

  // MXNet ends its threads at each fork, so a thread leaves its handles to the next one. They are
  // never destroyed, since the last threads end after the driver has begun to shut down.
  struct Handles {
    Handles() = default;
    Handles(const Handles&) = delete;
    Handles& operator=(const Handles&) = delete;
    ~Handles() {
      const std::lock_guard lock(Spare().mutex);
      Spare().by_device.merge(own);
    }

    // Null if neither this thread nor an ended one has one.
    Handle Find(int ordinal) {
      if (own.count(ordinal) == 0) {
        const std::lock_guard lock(Spare().mutex);
        own.insert(Spare().by_device.extract(ordinal));
      }
      return own.count(ordinal) == 0 ? nullptr : own.at(ordinal);
    }

    std::map<int, Handle> own;
  };

  struct Pool {
    std::mutex mutex;
    std::multimap<int, Handle> by_device;
  };

  static Pool& Spare() {
    static Pool* const pool = new Pool;  // It outlives the threads that end at exit.
    return *pool;
  }
};

}  // namespace mxop::cuda
