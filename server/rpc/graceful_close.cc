#include "server/rpc/graceful_close.h"

#include <grpc/event_engine/event_engine.h>
#include <grpcpp/alarm.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>
#include <netdb.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "server/rpc/open_files.h"
#include "server/rpc/peer_user.h"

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

// For refused calls to end. A stream's end can itself wait for what its client has sent.
constexpr std::chrono::milliseconds kLongestWait(100), kWaitStep(2);

// gRPC tells a call nothing of its connection but the peer's address, and several connections can
// have the same: all those of a Unix socket do. So it is shown one that ends in a slash and the
// connection's number. What comes before is for its logs.
EventEngine::ResolvedAddress Numbered(const EventEngine::ResolvedAddress& peer, int64_t number) {
  std::array<char, NI_MAXHOST> host{};
  if (peer.address()->sa_family != AF_UNIX)
    getnameinfo(peer.address(), peer.size(), host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  sockaddr_un shown{.sun_family = AF_UNIX};
  Format("{:.64}/{}", host.data(), number).copy(shown.sun_path, sizeof(shown.sun_path) - 1);
  return {reinterpret_cast<const sockaddr*>(&shown), sizeof(shown)};
}

// A read that finds its quota full needs gRPC's own context on its thread, and crashes without it.
// An alarm's callback has one, and a task of the event engine does not.
void RunInGrpc(std::chrono::milliseconds delay, std::function<void()> task) {
  const auto alarm = std::make_shared<grpc::Alarm>();  // It may ring before Set returns.
  alarm->Set(gpr_time_from_millis(delay.count(), GPR_TIMESPAN),
             [own = alarm, task = std::move(task)](bool) mutable {
               task();
               own.reset();
             });
}

// A connection, which may outlast gRPC's use of it. It reads into a buffer of its own, so that
// gRPC's last read can fail while the real one goes on.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(std::shared_ptr<EventEngine> engine, std::unique_ptr<Endpoint> socket,
             std::shared_ptr<Intake> intake, bool find_user)
      : engine_(std::move(engine)),
        socket_(std::move(socket)),
        intake_(std::move(intake)),
        peer_(intake_->Connect(find_user ? PeerUser(*socket_) : std::nullopt)) {}

  const EventEngine::ResolvedAddress& shown_address() const { return shown_address_; }

  // These three are for the time before Release.
  const Endpoint& socket() const { return *socket_; }

  bool Read(Callback on_read, SliceBuffer* to, Endpoint::ReadArgs hints) {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(must_shed_, false)) {
      reading_ = true;
      RunInGrpc({}, [self = shared_from_this()] {
        self->intake_->Shed();
        self->ReadOnceThereIsRoom(steady_clock::now() + kLongestWait);
      });
    } else if (BeginRead(hints)) {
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
    intake_->Disconnect(*peer_);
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
    must_shed_ = intake_->NoteReceived(*peer_, static_cast<int64_t>(received_.Length()));
    to.Swap(received_);
  }

  void ReadOnceThereIsRoom(steady_clock::time_point latest) {
    std::unique_lock lock(mutex_);
    if (!socket_) return;
    if (intake_->IsCrowded() && steady_clock::now() < latest) {
      RunInGrpc(kWaitStep,
                [self = shared_from_this(), latest] { self->ReadOnceThereIsRoom(latest); });
    } else if (BeginRead({})) {
      EndRead(std::move(lock), {});
    }
  }

  // Returns whether the read has ended too.
  bool BeginRead(Endpoint::ReadArgs hints) {
    reading_ = !socket_->Read(
        [self = shared_from_this()](absl::Status status) {
          self->EndRead(std::unique_lock(self->mutex_), std::move(status));
        },
        &received_, hints);
    return !reading_;
  }

  void EndRead(std::unique_lock<std::mutex> lock, absl::Status status) {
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
    reading_ = true;
    RunInGrpc({}, [self = shared_from_this()] { self->ReadOnceThereIsRoom({}); });
  }

  void Close(std::unique_lock<std::mutex> lock) {
    std::unique_ptr<Endpoint> socket = std::move(socket_);
    if (!socket) return;
    if (timer_ != EventEngine::TaskHandle::kInvalid) engine_->Cancel(timer_);
    lock.unlock();
    socket.reset();
    OpenConnections::Remove();
  }

  std::shared_ptr<EventEngine> engine_;
  std::unique_ptr<Endpoint> socket_;
  std::shared_ptr<Intake> intake_;
  std::shared_ptr<Intake::Peer> peer_;
  const EventEngine::ResolvedAddress shown_address_ =
      Numbered(socket_->GetPeerAddress(), peer_->number());

  std::atomic<int64_t> writing_ = 0;  // The bytes of the one write that may be under way.
  std::atomic<steady_clock::time_point> arrival_;

  std::mutex mutex_;
  SliceBuffer received_;
  Callback on_read_;
  SliceBuffer* to_ = nullptr;
  bool reading_ = false, ended_ = false, released_ = false, must_shed_ = false;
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
    return connection_->shown_address();
  }
  const EventEngine::ResolvedAddress& GetLocalAddress() const override {
    return connection_->socket().GetLocalAddress();
  }
  std::shared_ptr<TelemetryInfo> GetTelemetryInfo() const override { return nullptr; }

 private:
  std::shared_ptr<Connection> connection_;
};

// A server's settings, but for the quota of its sockets' buffers. A socket sets aside as much as
// its last burst had, and under the server's quota that would get calls cancelled. Past a quota of
// their own, sockets only give back what they have set aside, and read less at a time.
class SocketConfig final : public EndpointConfig {
 public:
  SocketConfig(const EndpointConfig& server, const grpc::ResourceQuota& quota)
      : server_(server), quota_(quota) {}

  std::optional<int> GetInt(absl::string_view key) const override { return server_.GetInt(key); }
  std::optional<absl::string_view> GetString(absl::string_view key) const override {
    return server_.GetString(key);
  }
  void* GetVoidPointer(absl::string_view key) const override {
    return key == GRPC_ARG_RESOURCE_QUOTA ? quota_.c_resource_quota() : server_.GetVoidPointer(key);
  }

 private:
  const EndpointConfig& server_;
  const grpc::ResourceQuota& quota_;
};

}  // namespace

// gRPC's own engine, but for the connections that it accepts.
class GracefulClose::SocketWrapper final : public EventEngine {
 public:
  SocketWrapper(std::shared_ptr<Intake> intake, bool find_users)
      : intake_(std::move(intake)), find_users_(find_users) {
    quota_.Resize(2 * intake_->limit());
  }

  absl::StatusOr<std::unique_ptr<Listener>> CreateListener(
      Listener::AcceptCallback on_accept, Callback on_shutdown, const EndpointConfig& config,
      std::unique_ptr<MemoryAllocatorFactory> allocators) override {
    return inner_->CreateListener(
        [inner = inner_, intake = intake_, find_users = find_users_,
         on_accept = std::move(on_accept)](std::unique_ptr<Endpoint> socket,
                                           MemoryAllocator allocator) mutable {
          OpenConnections::AddOnceThereIsRoom();
          on_accept(std::make_unique<Handle>(
                        std::make_shared<Connection>(inner, std::move(socket), intake, find_users)),
                    std::move(allocator));
        },
        std::move(on_shutdown), SocketConfig(config, quota_), std::move(allocators));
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
  std::shared_ptr<EventEngine> inner_ = grpc_event_engine::experimental::GetDefaultEventEngine();
  std::shared_ptr<Intake> intake_;
  bool find_users_;
  grpc::ResourceQuota quota_;
};

GracefulClose::GracefulClose(std::shared_ptr<Intake> intake, bool find_users)
    : engine_(std::make_shared<SocketWrapper>(std::move(intake), find_users)) {}

void GracefulClose::Attach(grpc::ServerBuilder& builder) const { builder.SetEventEngine(engine_); }

}  // namespace rondo
