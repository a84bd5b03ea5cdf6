// The server's side of TLS.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "base/result.h"

struct ssl_ctx_st;

namespace grpc {
class ServerCredentials;
namespace experimental {
class InMemoryCertificateProvider;
}
}  // namespace grpc

namespace rondo {

// Any thread may call Context, and one at a time the rest.
class Certificates {
 public:
  struct Files {  // In PEM.
    std::filesystem::path certificate, key;
    std::filesystem::path client_authority;  // With one, every client needs a certificate of it.
  };

  static Result<std::unique_ptr<Certificates>> Open(Files files);

  // Reads the files again, for new connections, and returns whether they have changed. Bad ones
  // change nothing.
  Result<bool> Refresh();

  std::shared_ptr<grpc::ServerCredentials> Credentials() const;
  // For a new connection of HTTP.
  std::shared_ptr<ssl_ctx_st> Context() const;

 private:
  explicit Certificates(Files files);

  Files files_;
  std::array<std::string, 3> texts_;
  std::shared_ptr<grpc::experimental::InMemoryCertificateProvider> provider_;
  mutable std::mutex mutex_;  // Guards the one below.
  std::shared_ptr<ssl_ctx_st> context_;
};

}  // namespace rondo
