#include "bridge/states.h"

#include <algorithm>
#include <iterator>

#include "bridge/services.h"

namespace mxop {

NodeCopy::NodeCopy() : family_(std::make_shared<Family>()), record_(std::make_shared<Record>()) {}

NodeCopy::NodeCopy(const NodeCopy& source)
    : family_(source.family_), record_(std::make_shared<Record>()) {
  const std::lock_guard lock(family_->mutex);
  Record& parent = *source.record_;
  record_->state = parent.state;
  std::copy_if(parent.made_before.begin(), parent.made_before.end(),
               std::back_inserter(record_->made_before),
               [](const std::weak_ptr<Record>& other) { return !other.expired(); });
  record_->made_before.push_back(
      std::exchange(parent.latest_copy[std::this_thread::get_id()], record_));
}

std::shared_ptr<SharedState> NodeCopy::ChooseState(DeviceKey device, const MakeState& make) const {
  const std::lock_guard lock(family_->mutex);
  record_->is_set_up = true;
  if (AutogradIsOn()) {
    std::shared_ptr<SharedState>& state = family_->under_autograd[device];
    return state != nullptr ? state : state = make();
  }
  for (auto other = record_->made_before.rbegin(); other != record_->made_before.rend(); ++other) {
    const std::shared_ptr<Record> kept = other->lock();
    if (kept == nullptr) continue;
    std::shared_ptr<SharedState> state = kept->state.lock();
    if (state == nullptr) kept->state = state = make();
    return state;
  }
  return make();
}

bool NodeCopy::is_set_up() const {
  const std::lock_guard lock(family_->mutex);
  return record_->is_set_up;
}

}  // namespace mxop
