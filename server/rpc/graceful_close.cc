#include "server/rpc/graceful_close.h"

#include <arpa/inet.h>
#include <grpc/event_engine/event_engine.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <utility>

#include "server/rpc/open_files.h"

namespace rondo {
namespace {

using grpc_event_engine::experimental::EndpointConfig;
using grpc_event_engine::experimental::EventEngine;
using grpc_event_engine::experimental::MemoryAllocator;
using grpc_event_engine::experimental::MemoryAllocatorFactory;
using grpc_event_engine::experimental::SliceBuffer;
using Callback = absl::AnyInvocable<void(absl::Status)>;
using Endpoint = EventEngine::Endpoint;
using std::chrono::steady_clock;

// What is written is taken to have arrived when it would have at a megabit a second. A socket holds
// 4 MiB at most. So a failed handshake, of which only the close tells, ends at once.
constexpr std::chrono::microseconds kByteTime(8);
constexpr int64_t kMaxUnsentBytes = 4 << 20;

// HOST:PORT, with an address of IPv4 as such, even on a socket of IPv6.
std::string TextOf(const EventEngine::ResolvedAddress& address) {
  const auto& four = *reinterpret_cast<const sockaddr_in*>(address.address());
  const auto& six = *reinterpret_cast<const sockaddr_in6*>(address.address());
  std::array<char, INET6_ADDRSTRLEN> host{};
  if (four.sin_family == AF_INET) {
    inet_ntop(AF_INET, &four.sin_addr, host.data(), host.size());
  } else {
    const bool mapped = IN6_IS_ADDR_V4MAPPED(&six.sin6_addr);
    inet_ntop(mapped ? AF_INET : AF_INET6, six.sin6_addr.s6_addr + (mapped ? 12 : 0), host.data(),
              host.size());
  }
  return Format("{}:{}", host.data(), ntohs(four.sin_port));
}

// A connection, which may outlast gRPC's use of it. It reads into a buffer of its own, so that
// gRPC's last read can fail while the real one goes on.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(std::shared_ptr<EventEngine> engine, std::unique_ptr<Endpoint> socket,
             std::shared_ptr<Intake> intake, absl::AnyInvocable<void()> on_closed)
      : engine_(std::move(engine)),
        socket_(std::move(socket)),
        intake_(std::move(intake)),
        on_closed_(std::move(on_closed)) {}

  // These three are for the time before Release.
  const Endpoint& socket() const { return *socket_; }

  bool Read(Callback on_read, SliceBuffer* to, Endpoint::ReadArgs hints) {
    const std::scoped_lock lock(mutex_);
    if (BeginRead(hints)) {
      Deliver(*to);
      return true;
    }
    on_read_ = std::move(on_read);
    to_ = to;
    return false;
  }

  bool Write(Callback on_written, SliceBuffer* data, Endpoint::WriteArgs hints) {
    writing_ = static_cast<int64_t>(data->Length());
    const bool done = socket_->Write(
        [self = shared_from_this(), then = std::move(on_written)](absl::Status status) mutable {
          self->EndWrite();
          then(std::move(status));
        },
        data, std::move(hints));
    if (done) EndWrite();
    return done;
  }

  void Release() {
    std::unique_lock lock(mutex_);
    released_ = true;
    intake_->Disconnect(address_, *peer_);
    if (on_read_) {
      engine_->Run([on_read = std::exchange(on_read_, nullptr)] mutable {
        on_read(absl::CancelledError("the connection is closed"));
      });
    }
    // Where gRPC gives up on a write, there is nothing whole to deliver.
    const steady_clock::duration left = arrival_.load() - steady_clock::now();
    if (ended_ || writing_ > 0 || left.count() <= 0) return Close(std::move(lock));
    timer_ = engine_->RunAfter(
        left, [self = shared_from_this()] { self->Close(std::unique_lock(self->mutex_)); });
    if (!reading_) Discard();
  }

 private:
  void Deliver(SliceBuffer& to) {
    if (intake_->NoteReceived(*peer_, static_cast<int64_t>(received_.Length())))
      engine_->Run([intake = intake_] { intake->Shed(); });
    to.Swap(received_);
  }

  // Returns whether the read has ended too.
  bool BeginRead(Endpoint::ReadArgs hints) {
    reading_ = !socket_->Read(
        [self = shared_from_this()](absl::Status status) { self->EndRead(std::move(status)); },
        &received_, hints);
    return !reading_;
  }

  void EndRead(absl::Status status) {
    std::unique_lock lock(mutex_);
    reading_ = false;
    ended_ = !status.ok();
    if (released_) return ended_ || !socket_ ? Close(std::move(lock)) : Discard();
    Deliver(*to_);
    Callback on_read = std::exchange(on_read_, nullptr);
    lock.unlock();
    on_read(std::move(status));
  }

  void EndWrite() {
    const steady_clock::time_point now = steady_clock::now();
    arrival_ = std::min(std::max(arrival_.load(), now) + writing_.load() * kByteTime,
                        now + kMaxUnsentBytes * kByteTime);
    writing_ = 0;
  }

  void Discard() {
    if (BeginRead({})) engine_->Run([self = shared_from_this()] { self->EndRead({}); });
  }

  void Close(std::unique_lock<std::mutex> lock) {
    std::unique_ptr<Endpoint> socket = std::move(socket_);
    if (!socket) return;
    if (timer_ != EventEngine::TaskHandle::kInvalid) engine_->Cancel(timer_);
    lock.unlock();
    socket.reset();
    on_closed_();
  }

  std::shared_ptr<EventEngine> engine_;
  std::unique_ptr<Endpoint> socket_;
  const std::string address_ = TextOf(socket_->GetPeerAddress());
  std::shared_ptr<Intake> intake_;
  std::shared_ptr<Intake::Peer> peer_ = intake_->Connect(address_);
  absl::AnyInvocable<void()> on_closed_;

  std::atomic<int64_t> writing_ = 0;  // The bytes of the one write that may be under way.
  std::atomic<steady_clock::time_point> arrival_;

  std::mutex mutex_;
  SliceBuffer received_;
  Callback on_read_;
  SliceBuffer* to_ = nullptr;
  bool reading_ = false, ended_ = false, released_ = false;
  EventEngine::TaskHandle timer_ = EventEngine::TaskHandle::kInvalid;
};

// What gRPC holds of a connection.
class Handle final : public Endpoint {
 public:
  explicit Handle(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}
  ~Handle() override { connection_->Release(); }

  bool Read(Callback on_read, SliceBuffer* to, ReadArgs hints) override {
    return connection_->Read(std::move(on_read), to, hints);
  }
  bool Write(Callback on_written, SliceBuffer* data, WriteArgs hints) override {
    return connection_->Write(std::move(on_written), data, std::move(hints));
  }
  const EventEngine::ResolvedAddress& GetPeerAddress() const override {
    return connection_->socket().GetPeerAddress();
  }
  const EventEngine::ResolvedAddress& GetLocalAddress() const override {
    return connection_->socket().GetLocalAddress();
  }
  std::shared_ptr<TelemetryInfo> GetTelemetryInfo() const override { return nullptr; }

 private:
  std::shared_ptr<Connection> connection_;
};

}  // namespace

// gRPC's own engine, but for the connections that it accepts.
class GracefulClose::SocketWrapper final : public EventEngine {
 public:
  explicit SocketWrapper(std::shared_ptr<Intake> intake) : intake_(std::move(intake)) {}

  void Await(std::chrono::system_clock::time_point deadline) const {
    std::unique_lock lock(open_->mutex);
    open_->changed.wait_until(lock, deadline, [&] { return open_->count == 0; });
  }

  absl::StatusOr<std::unique_ptr<Listener>> CreateListener(
      Listener::AcceptCallback on_accept, Callback on_shutdown, const EndpointConfig& config,
      std::unique_ptr<MemoryAllocatorFactory> allocators) override {
    return inner_->CreateListener(
        [inner = inner_, open = open_, intake = intake_, on_accept = std::move(on_accept)](
            std::unique_ptr<Endpoint> socket, MemoryAllocator allocator) mutable {
          open->AwaitRoom();
          open->Add(1);
          on_accept(std::make_unique<Handle>(std::make_shared<Connection>(
                        inner, std::move(socket), intake, [open] { open->Add(-1); })),
                    std::move(allocator));
        },
        std::move(on_shutdown), config, std::move(allocators));
  }

  ConnectionHandle Connect(OnConnectCallback on_connect, const ResolvedAddress& address,
                           const EndpointConfig& config, MemoryAllocator allocator,
                           Duration timeout) override {
    return inner_->Connect(std::move(on_connect), address, config, std::move(allocator), timeout);
  }
  bool CancelConnect(ConnectionHandle handle) override { return inner_->CancelConnect(handle); }
  bool IsWorkerThread() override { return inner_->IsWorkerThread(); }
  absl::StatusOr<std::unique_ptr<DNSResolver>> GetDNSResolver(
      const DNSResolver::ResolverOptions& options) override {
    return inner_->GetDNSResolver(options);
  }
  void Run(Closure* closure) override { inner_->Run(closure); }
  void Run(absl::AnyInvocable<void()> closure) override { inner_->Run(std::move(closure)); }
  TaskHandle RunAfter(Duration when, Closure* closure) override {
    return inner_->RunAfter(when, closure);
  }
  TaskHandle RunAfter(Duration when, absl::AnyInvocable<void()> closure) override {
    return inner_->RunAfter(when, std::move(closure));
  }
  bool Cancel(TaskHandle handle) override { return inner_->Cancel(handle); }

 private:
  struct Open {
    // gRPC accepts no other connection meanwhile, so they wait in the kernel's backlog.
    void AwaitRoom() {
      std::unique_lock lock(mutex);
      const auto has_room = [&] { return count < MostConnections(); };
      if (!has_room() && !std::exchange(warned, true)) {
        spdlog::warn(
            "new clients wait while {} connections are open; raise the hard limit of open files "
            "(ulimit -Hn)",
            count);
      }
      changed.wait(lock, has_room);
    }

    void Add(int64_t connections) {
      const std::scoped_lock lock(mutex);
      count += connections;
      changed.notify_all();
    }

    std::mutex mutex;
    std::condition_variable changed;
    int64_t count = 0;
    bool warned = false;
  };

  std::shared_ptr<EventEngine> inner_ = grpc_event_engine::experimental::GetDefaultEventEngine();
  std::shared_ptr<Intake> intake_;
  std::shared_ptr<Open> open_ = std::make_shared<Open>();
};

GracefulClose::GracefulClose(std::shared_ptr<Intake> intake)
    : engine_(std::make_shared<SocketWrapper>(std::move(intake))) {}

void GracefulClose::Attach(grpc::ServerBuilder& builder) const { builder.SetEventEngine(engine_); }

void GracefulClose::Await(std::chrono::system_clock::time_point deadline) const {
  engine_->Await(deadline);
}

}  // namespace rondo
