// The bytes of a body or a message while they arrive.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string_view>
#include <tuple>

#include "base/host_memory.h"

namespace rondo::http {

// It grows with what has come, whatever size was announced. Its memory is from malloc, as the
// intake expects of what it counts.
class Upload {
 public:
  Status Append(std::string_view bytes) {
    if (bytes.size() > capacity_ - size_) {
      const size_t capacity = std::max(size_ + bytes.size(), 2 * capacity_);
      void* const grown = std::realloc(bytes_.get(), capacity);
      if (grown == nullptr) return OutOfHostMemory();
      std::ignore = bytes_.release();
      bytes_.reset(static_cast<char*>(grown));
      capacity_ = capacity;
    }
    size_ += bytes.copy(bytes_.get() + size_, bytes.size());
    return {};
  }

  std::string_view view() const { return {bytes_.get(), size_}; }
  int64_t size() const { return static_cast<int64_t>(size_); }

 private:
  struct Free {
    void operator()(char* bytes) const { std::free(bytes); }
  };

  std::unique_ptr<char, Free> bytes_;
  size_t size_ = 0, capacity_ = 0;
};

}  // namespace rondo::http
