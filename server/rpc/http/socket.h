// TCP sockets that never block, with or without TLS.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "files/descriptor.h"

struct ssl_ctx_st;
struct ssl_st;

namespace rondo::http {

// One thread at a time may call it.
class Socket {
 public:
  enum class Outcome : uint8_t { kDone, kNeedsReadable, kNeedsWritable, kEnded };
  struct Step {
    Outcome outcome = Outcome::kDone;
    size_t bytes = 0;
  };

  // `tls` is null without TLS. Otherwise the first reads shake hands.
  Socket(Descriptor descriptor, ssl_ctx_st* tls);

  int descriptor() const { return descriptor_.get(); }

  Step Read(std::span<char> to);
  // One that has to wait is to be tried again with the same bytes.
  Step Write(std::string_view bytes);
  // Later reads give what arrives as it is, for it to be dropped.
  void EndOutput();

  // The first name in the client's certificate, as gRPC has it. Empty without one.
  std::string CertificateName() const;
  bool HasPeerLeft() const;
  // Whether the client's host has yet to confirm some of what was written.
  bool HasUnsentBytes() const;

 private:
  Step StepOfTls(int result, size_t bytes);

  Descriptor descriptor_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
  bool broken_ = false;
};

}  // namespace rondo::http
