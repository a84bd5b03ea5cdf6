// The blocks of memory that Rondo's own clients have shared. It knows no protocol.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "base/result.h"
#include "files/descriptor.h"

namespace rondo {

// Its client can change the bytes at any time, so check only a copy of them. They never fault.
struct BlockSlice {
  std::span<char> bytes;
  std::shared_ptr<const void> owner;  // It keeps them mapped.
};

// A block counts against the limits for as long as it is mapped. Any thread may call it.
class Blocks {
 public:
  // Zero for no limit of a caller's own.
  struct Options {
    int64_t max_blocks = 1024, max_caller_blocks = 0;
    int64_t max_bytes = int64_t{64} << 30, max_caller_bytes = 0;
  };

  explicit Blocks(const Options& options);

  // Maps and seals a memfd, all of whose pages exist.
  Result<BlockSlice> Map(const std::string& caller, const Descriptor& file);
  // The same, and gives it a handle that nobody can guess.
  Result<std::string> Add(const std::string& caller, const Descriptor& file);
  void Drop(const std::string& handle);

  // It fails with kNotFound for a handle that is not that caller's.
  Result<BlockSlice> Find(std::string_view caller, std::string_view handle, uint64_t offset,
                          uint64_t size) const;

 private:
  class Usage;
  struct Named {
    std::string caller;
    BlockSlice whole;
  };

  const std::shared_ptr<Usage> usage_;  // The mappings have it too.
  mutable std::mutex mutex_;            // Guards the one below.
  std::map<std::string, Named, std::less<>> named_;
};

// 128 random bits, as hexadecimal digits.
std::string Unguessable();

}  // namespace rondo
