#include "client/cpp/link/stream_link.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <climits>
#include <deque>
#include <utility>
#include <vector>

#include "client/cpp/link/serial_tasks.h"

namespace rondo {
namespace {

using link::Kind;

// Small enough to stay in the processors' caches.
constexpr size_t kRingBytes = 1 << 20;
// Enough of a stream's requests to keep it busy. More would only wait in the server's memory.
constexpr size_t kAheadBytes = 128 << 10;
constexpr size_t kMostKeptResponse = 64 << 10, kMostKeptResponses = 32;
// A server that has gone silent is given up after twice this.
constexpr std::chrono::seconds kKeepalive(10);
constexpr std::chrono::seconds kLongestUnused(2);

using Response = std::unique_ptr<v1::StreamResponse>;

// Their memory serves again.
thread_local std::vector<Response> spare_responses;

Response TakeResponse() {
  if (spare_responses.empty()) return std::make_unique<v1::StreamResponse>();
  Response spare = std::move(spare_responses.back());
  spare_responses.pop_back();
  return spare;
}

}  // namespace

// Only the link's thread ends it. What it tells its owner may block in a caller's callback.
class StreamLink::Transport final : public CallTransport {
 public:
  Transport(StreamLink& link, uint32_t number, Owner& owner)
      : link_(link), link_owner_(link.shared_from_this()), number_(number), owner_(owner) {}

  void Receive(Response response, size_t bytes) {
    Tell([this, response = std::move(response), bytes]() mutable {
      if (!response->handover()) NoteAnswer();
      owner_.Received(*response);
      if (bytes <= kMostKeptResponse && spare_responses.size() < kMostKeptResponses)
        spare_responses.push_back(std::move(response));
    });
  }

  void End(const grpc::Status& status) {
    Tell([&owner = owner_, status] { owner.Ended(status); });
  }

 private:
  bool ready() const override {
    return !stopped_ && link::IsInWindow(unanswered_.size(), unanswered_bytes_) &&
           (unanswered_.size() < 2 || unanswered_bytes_ < kAheadBytes);
  }

  void Send(std::shared_ptr<const v1::StreamRequest> request) override {
    const size_t size = request->ByteSizeLong();
    if (size > INT_MAX) return Stop({grpc::RESOURCE_EXHAUSTED, "the message is larger than max"});
    unanswered_.push_back(size);
    unanswered_bytes_ += size;
    link_.Write({{number_, Kind::kMessage, static_cast<uint32_t>(size)},
                 [request = std::move(request)](char* to) {
                   std::ignore =
                       request->SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(to));
                 }});
  }

  void EndInput() override { link_.Write({{number_, Kind::kEndInput}}); }
  void Cancel() override { Stop(grpc::Status::CANCELLED); }
  bool uses_shared_memory() const override { return true; }

  // The task may destroy this transport.
  void Tell(Task task) {
    StreamLink& link = link_;
    std::shared_ptr<SerialTasks> tasks = tasks_;
    if (tasks->Add(std::move(task))) link.Defer([tasks = std::move(tasks)] { tasks->Run(); });
  }

  // It does not wait for the server, which may be frozen.
  void Stop(grpc::Status status) {
    if (std::exchange(stopped_, true)) return;
    link_.Write({{number_, Kind::kCancel}});
    link_.Post([&link = link_, number = number_, status = std::move(status)] {
      link.End(number, status);
    });
  }

  void NoteAnswer() {
    const std::scoped_lock lock(owner_.mutex());
    if (unanswered_.empty()) return;
    const bool was_ready = ready();
    unanswered_bytes_ -= unanswered_.front();
    unanswered_.pop_front();
    if (!was_ready) owner_.Write();
  }

  StreamLink& link_;
  const std::shared_ptr<LinkEnd> link_owner_;
  const std::shared_ptr<SerialTasks> tasks_ = std::make_shared<SerialTasks>();
  const uint32_t number_;
  Owner& owner_;
  std::deque<size_t> unanswered_;  // Their sizes.
  size_t unanswered_bytes_ = 0;
  bool stopped_ = false;
};

std::shared_ptr<StreamLink> StreamLink::Open(const v1::ShareMemoryResponse& invitation) {
  Descriptor socket = AcceptInvitation(invitation);
  if (!socket) return nullptr;
  link::Packet answer{"", Descriptor()};
  std::optional<SharedBlock> rings =
      SharedBlock::Share(socket, link::kAddRings, link::kCounterBytes + 2 * kRingBytes, answer);
  if (!rings || !answer.file) return nullptr;
  auto opened =
      std::make_shared<StreamLink>(std::move(socket), *std::move(rings), std::move(answer.file));
  return opened->Start() ? opened : nullptr;
}

StreamLink::StreamLink(Descriptor socket, SharedBlock rings, Descriptor doorbell)
    : LinkEnd(rings.bytes(), link::Side::kClient, socket.get(),
              [file = doorbell.get()] { eventfd_write(file, 1); }),
      socket_(std::move(socket)),
      block_(std::move(rings)),
      server_doorbell_(std::move(doorbell)) {}

bool StreamLink::Promise() {
  const std::scoped_lock lock(mutex_);
  if (refuses_ || streams_ >= link::kMaxStreams || last_number_ > INT_MAX) return false;
  ++streams_;
  return true;
}

std::unique_ptr<CallTransport> StreamLink::StartCall(const std::string& token,
                                                     CallTransport::Owner& owner) {
  const std::scoped_lock lock(mutex_);
  if (refuses_ || token.size() > link::kMaxTokenBytes) {
    --streams_;
    return nullptr;
  }
  auto transport = std::make_unique<Transport>(*this, ++last_number_, owner);
  calls_[last_number_] = transport.get();
  Write({{last_number_, Kind::kOpen, static_cast<uint32_t>(token.size())},
         [token](char* to) { token.copy(to, token.size()); }});
  return transport;
}

bool StreamLink::Take(const link::Piece& piece) {
  heard_ = true;
  if (piece.first() && piece.last()) return TakeFrame(piece.header, piece.bytes);
  if (piece.header.length > INT_MAX) return false;
  if (piece.first()) pieces_.reserve(piece.header.length);
  pieces_ += piece.bytes;
  return !piece.last() || TakeFrame(piece.header, std::exchange(pieces_, {}));
}

bool StreamLink::TakeFrame(const link::FrameHeader& header, std::string_view bytes) {
  if (header.kind == Kind::kPing) return true;
  std::unique_lock lock(mutex_);
  const auto found = calls_.find(header.stream);
  if (found == calls_.end()) return false;
  Transport* const call = found->second;
  if (header.kind == Kind::kMessage) {
    lock.unlock();
    if (call == nullptr) return true;
    Response response = TakeResponse();
    if (!response->ParseFromString(bytes)) return false;
    call->Receive(std::move(response), bytes.size());
    return true;
  }
  v1::Error ending;
  if (header.kind != Kind::kFinish || !ending.ParseFromString(bytes)) return false;
  calls_.erase(found);
  --streams_;
  lock.unlock();
  if (call != nullptr) call->End({static_cast<grpc::StatusCode>(ending.code()), ending.message()});
  return true;
}

void StreamLink::End(uint32_t number, const grpc::Status& status) {
  std::unique_lock lock(mutex_);
  const auto found = calls_.find(number);
  Transport* const call = found == calls_.end() ? nullptr : std::exchange(found->second, nullptr);
  lock.unlock();
  if (call != nullptr) call->End(status);
}

void StreamLink::OnDoorbell() {
  char ring = 0;
  ssize_t size = 1;
  while (size > 0) size = recv(socket_.get(), &ring, 1, MSG_DONTWAIT);
  if (size < 0 && errno == EAGAIN) return;
  while (HasFrames()) ReadSome();
  cause_ = "it has closed the link of shared memory";
  Close();
}

void StreamLink::Tend(std::chrono::steady_clock::time_point now) {
  if (std::exchange(heard_, false) || HasFrames()) {
    last_heard_ = now;
    pinged_.reset();
  }
  if (now - last_heard_ < kLongestUnused) return;
  std::unique_lock lock(mutex_);
  const bool unused = refuses_ |= streams_ == 0;
  lock.unlock();
  if (unused || now - pinged_.value_or(now) > kKeepalive) {
    cause_ = "it is silent on the link of shared memory";
    Close();
  } else if (!pinged_ && now - last_heard_ > kKeepalive) {
    pinged_ = now;
    Write({{.kind = Kind::kPing}});
  }
}

void StreamLink::OnClosed() {
  shutdown(socket_.get(), SHUT_RDWR);
  std::unique_lock lock(mutex_);
  refuses_ = true;
  const auto calls = std::exchange(calls_, {});
  lock.unlock();
  for (const auto& [number, call] : calls) {
    if (call != nullptr) call->End({grpc::UNAVAILABLE, cause_});
  }
}

}  // namespace rondo
