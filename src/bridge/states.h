// Which state a stateful node gets, such as LSoftmax's schedule.
//
// MXNet asks for a new state at each call of a cached graph, whenever a Module meets another batch
// size, and for the mirror that repeats a node in the backward pass. All of these must go on with
// the state that they had, while a new bind starts afresh. MXNet does not say which case it is, but
// the way in which it has copied the node does:
//
//   bind       copies the user's node twice in a row: one to keep, and one to run
//   reshape    does the same with the kept one
//   mirroring and pointwise fusion copy the one that runs
//
// So an executor's state is noted on its kept copy, and every copy of that inherits it.
#pragma once

#include <mxnet/engine.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace mxop {

struct SharedState {
  std::shared_ptr<void> operators_own;
  // Makes MXNet's engine run all passes that share the state in the order of their calls.
  std::shared_ptr<mxnet::engine::Var> variable;
  std::string node_name;  // Of the node that it was made for.
  std::atomic<bool> has_mirror = false;
};

// Lies in a stateful node's attributes, and is copied with them.
class NodeCopy {
 public:
  using DeviceKey = std::pair<int, int>;
  using MakeState = std::function<std::shared_ptr<SharedState>()>;

  NodeCopy();  // For a node that is no copy.
  NodeCopy(const NodeCopy& source);
  NodeCopy(NodeCopy&&) = default;

  // The state for the graph that MXNet is setting up on this thread.
  std::shared_ptr<SharedState> ChooseState(DeviceKey device, const MakeState& make) const;

  // Whether this very copy has been given a state.
  bool is_set_up() const;

 private:
  // What all copies of a node share.
  struct Family {
    std::mutex mutex;
    std::map<DeviceKey, std::shared_ptr<SharedState>> under_autograd;
  };

  struct Record {
    std::weak_ptr<SharedState> state;
    // The copies made just before this one's ancestors and itself, from the same source. The last
    // that is still alive is the one that an executor keeps.
    std::vector<std::weak_ptr<Record>> made_before;
    std::map<std::thread::id, std::weak_ptr<Record>> latest_copy;
    bool is_set_up = false;
  };

  std::shared_ptr<Family> family_;
  std::shared_ptr<Record> record_;
};

}  // namespace mxop
