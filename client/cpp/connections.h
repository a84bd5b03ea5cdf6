// Which replica a call goes to.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "client/cpp/access.h"
#include "rondo/v1/rondo.grpc.pb.h"

namespace rondo {

class Links;

struct Connection {
  // What a user needs to know of a call on it that failed.
  Error ErrorOf(const grpc::Status& status) const;
  // Gives a call the token, if there is one.
  void Sign(grpc::ClientContext& context) const;
  // As it is sent.
  std::string BearerToken() const;

  std::string address, token;
  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<v1::RondoService::Stub> rondo;
};

// Whether the server ended the call because a message was past its limit.
bool IsTooLarge(const grpc::Status& status);

// Any thread may call it.
class Connections {
 public:
  // `addresses` has commas between them.
  Connections(std::string_view addresses, int streams_per_connection, const Access& access,
              bool shared_memory);

  const std::vector<std::string>& addresses() const { return addresses_; }
  Links& links() const { return *links_; }

  // Its calls take turns among the hosts of one address.
  std::shared_ptr<const Connection> ForCall();
  // To one host, chosen anew every few streams or moments, so that a new replica gets its share.
  std::shared_ptr<const Connection> ForStream();
  // To one host, chosen anew every few moments, so that a later call can reach the same one.
  std::shared_ptr<const Connection> ForTape();
  // A new one, to the first host of the next address, or of that one.
  std::shared_ptr<const Connection> ForTrainer();
  std::shared_ptr<const Connection> ForTrainerAt(const std::string& address) const;
  // The next call or stream goes to the next address.
  void Avoid(const Connection& failed);

 private:
  const std::string& NextAddress() { return addresses_[turn_++ % addresses_.size()]; }
  std::shared_ptr<const Connection> Connect(const std::string& address,
                                            std::string_view policy) const;

  const std::vector<std::string> addresses_;
  const int streams_per_connection_;
  const std::string token_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  const std::shared_ptr<Links> links_;
  std::mutex mutex_;  // Guards all below.
  size_t turn_;
  std::shared_ptr<const Connection> for_calls_, for_streams_, for_tapes_;
  int streams_ = 0;
  std::chrono::steady_clock::time_point streams_connected_, tapes_connected_;
};

}  // namespace rondo
