#include "server/rpc/http/listener.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/host_memory.h"
#include "server/rpc/http/connection.h"
#include "server/rpc/open_files.h"

namespace rondo::http {
namespace {

constexpr int64_t kConnectionBytes = 64 << 10;  // Roughly, with TLS.
// After a failure, such as a lack of files.
constexpr std::chrono::milliseconds kAcceptPause(10);

int ThreadCount() {
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency() / 2), 2, 8);
}

}  // namespace

Listener::Thread::Thread(Sessions given)
    : sessions(std::move(given)), loop(1, [this] {
        const Clock::time_point now = Clock::now();
        std::erase_if(sessions.open, [now](const auto& session) { return !session->Tick(now); });
      }) {
  sessions.loop = &loop;
}

Listener::Listener(const Options& options, const Certificates* certificates, ServerContext& context,
                   const ListenAddress& address, std::vector<ListeningSocket> sockets)
    : sockets_(std::move(sockets)),
      addresses_(address.WithPort(sockets_[0].port)),
      certificates_(certificates),
      origins_{options.allowed_origins, certificates != nullptr, context.tokens != nullptr,
               std::ranges::all_of(sockets_, &ListeningSocket::loopback)},
      workers_(ThreadCount()) {
  for (int count = ThreadCount(); count > 0; --count) {
    threads_.emplace_back(Sessions{context, origins_, workers_, inflater_,
                                   std::chrono::seconds(options.keepalive_seconds),
                                   std::chrono::seconds(options.connection_seconds)});
  }
  accepting_.reserve(sockets_.size());
  for (const ListeningSocket& socket : sockets_)
    accepting_.emplace_back(std::bind_front(&Listener::Accept, this), socket.descriptor.get());
}

Result<std::unique_ptr<Listener>> Listener::Start(const Options& options,
                                                  const Certificates* certificates,
                                                  ServerContext& context) {
  RONDO_ASSIGN(const auto address, ListenAddress::Resolve(options.address, "--http-listen"));
  RONDO_ASSIGN(std::vector<ListeningSocket> sockets, ListeningSocket::Open(address));
  return std::unique_ptr<Listener>(
      new Listener(options, certificates, context, address, std::move(sockets)));
}

void Listener::Accept(const std::stop_token& stop, int listening) {
  auto next = threads_.begin();
  while (!stop.stop_requested()) {
    Descriptor accepted(accept4(listening, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!accepted || !HostMemory::HasRoom(kConnectionBytes)) {
      std::this_thread::sleep_for(kAcceptPause);
      continue;
    }
    if (!OpenConnections::AddOnceThereIsRoom(stop)) return;
    Socket socket(std::move(accepted), certificates_ ? certificates_->Context().get() : nullptr);
    next->loop.Post([&sessions = next->sessions, lease = lease_, own = std::move(socket)] mutable {
      StartConnection(sessions, std::move(lease), std::move(own));
    });
    if (++next == threads_.end()) next = threads_.begin();
  }
}

void Listener::Drain() {
  if (accepting_.empty()) return;
  for (std::jthread& thread : accepting_) thread.request_stop();
  for (const ListeningSocket& socket : sockets_) shutdown(socket.descriptor.get(), SHUT_RDWR);
  accepting_.clear();
  for (Thread& thread : threads_)
    thread.loop.Post([&sessions = thread.sessions] { sessions.draining = true; });
}

Listener::~Listener() {
  Drain();
  const std::future<void> released = lease_->get_future();
  lease_.reset();
  released.wait();
}

}  // namespace rondo::http
