// Foresees the bytes of a reply's tensors from the last reply of its kind.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <mutex>
#include <string>

namespace rondo {

// Any thread may call it.
class ReplySizes {
 public:
  struct Kind {
    std::string model;
    bool backward = false;

    auto operator<=>(const Kind&) const = default;
  };

  size_t Foresee(const Kind& kind, size_t sent) {
    const std::scoped_lock lock(mutex_);
    const auto found = last_.find(kind);
    if (found == last_.end()) return sent + sent / 8;
    const auto [last_sent, received] = found->second;
    // The weights' gradients do not grow with the inputs.
    if (kind.backward) return received + std::max(sent, last_sent) - last_sent;
    // Nor do the states, which may have been most of the last reply.
    return std::min({received * sent / std::max<size_t>(last_sent, 1),
                     kMostGrowth * std::max(sent, received), kMostBytes});
  }

  void Note(const Kind& kind, size_t sent, size_t received) {
    const std::scoped_lock lock(mutex_);
    last_[kind] = {sent, received};
  }

 private:
  static constexpr size_t kMostBytes = 1 << 30, kMostGrowth = 4;

  struct Sizes {
    size_t sent = 0, received = 0;
  };

  std::mutex mutex_;  // Guards the one below.
  std::map<Kind, Sizes> last_;
};

}  // namespace rondo
