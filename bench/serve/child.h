// A server in a process of its own, on loopback.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/result.h"

namespace rondo::bench {

class Child {
 public:
  struct Memory {  // In bytes.
    double host = 0, device = 0;
  };

  // Returns once the command's standard error, which goes to `log`, says where it listens.
  static Result<std::unique_ptr<Child>> Start(std::vector<std::string> command,
                                              const std::filesystem::path& log);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t id() const { return id_; }
  const std::string& address() const { return address_; }

  // Of a rondo-server: its resident set, and what its devices have reserved.
  Result<Memory> ReadMemory() const;

 private:
  Child() = default;

  pid_t id_ = 0;
  std::string address_, metrics_url_;
};

}  // namespace rondo::bench
