#include "server/rpc/standard_services.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"

namespace rondo {
namespace {

using google::protobuf::FileDescriptor;
using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using grpc::reflection::v1::ServerReflectionRequest;
using grpc::reflection::v1::ServerReflectionResponse;

constexpr std::string_view kHealth = "grpc.health.v1.Health";

// A stream of small messages, which deletes itself when its call is done.
template <typename Request>
class SmallStream : public RawReactor, public DuplexCall {
 public:
  SmallStream(ServerContext& server, const grpc::CallbackServerContext& context)
      : reader_(std::in_place, *server.intake, context.peer(), Intake::Reader::Kind::kStream,
                [this](Error error) { Refuse(std::move(error)); }) {
    Start();
  }

  void Send(const google::protobuf::MessageLite& reply) {
    Update([&] {
      if (open()) replies_.push_back(Serialize(reply));
    });
  }

 protected:
  // Returns whether to read another.
  virtual bool Receive(const Request& request) = 0;

  void OnDone() override {
    reader_.reset();
    AwaitUpdate();
    delete this;
  }

 private:
  static constexpr size_t kMostBytes = 4 << 10;

  // Each counts as a quarter of the window.
  Held held() const override { return {replies_.size(), std::ssize(replies_) * kWindowBytes / 4}; }
  bool HasReply() const override { return !replies_.empty(); }
  void ReadRequest() override { StartRead(&incoming_); }
  void WriteReply() override { StartWrite(&replies_.front()); }
  void PopReply() override { replies_.pop_front(); }
  void End(const Status& status) override {
    Finish(status ? grpc::Status::OK : ToStatus(status.error()));
  }

  void OnReadDone(bool ok) override {
    if (!ok) return EndInput();
    if (reader_) reader_->NoteMessage(static_cast<int64_t>(incoming_.Length()));
    Request request;
    const Status parsed = incoming_.Length() <= kMostBytes
                              ? Parse(incoming_, request)
                              : Invalid("this service takes {} bytes at most", kMostBytes);
    if (!parsed) return Refuse(parsed.error());
    if (Receive(request)) Update([&] { NoteRead(); });
  }
  void OnWriteDone(bool ok) override {
    if (!ok) Cancel();
    Written();
  }
  void OnCancel() override { Cancel(); }

  grpc::ByteBuffer incoming_;
  std::deque<grpc::ByteBuffer> replies_;  // The call's lock guards it.
  std::optional<Intake::Reader> reader_;
};

// With all that it imports.
void AddFile(const FileDescriptor& file, std::set<const FileDescriptor*>& added,
             ServerReflectionResponse& response) {
  if (!added.insert(&file).second) return;
  google::protobuf::FileDescriptorProto described;
  file.CopyTo(&described);
  response.mutable_file_descriptor_response()->add_file_descriptor_proto(
      described.SerializeAsString());
  for (int index = 0; index < file.dependency_count(); ++index)
    AddFile(*file.dependency(index), added, response);
}

class Reflection final : public SmallStream<ServerReflectionRequest> {
 public:
  Reflection(ServerContext& server, const grpc::CallbackServerContext& context,
             const std::vector<std::string>& services)
      : SmallStream(server, context), services_(services) {}

 private:
  // No message here has extensions.
  bool Receive(const ServerReflectionRequest& request) override {
    const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
    ServerReflectionResponse response;
    response.set_valid_host(request.host());
    *response.mutable_original_request() = request;
    const FileDescriptor* file =
        request.has_file_by_filename()
            ? pool.FindFileByName(request.file_by_filename())
            : pool.FindFileContainingSymbol(request.file_containing_symbol());
    if (std::set<const FileDescriptor*> added; file != nullptr) {
      AddFile(*file, added, response);
    } else if (request.has_list_services()) {
      for (const std::string& name : services_)
        response.mutable_list_services_response()->add_service()->set_name(name);
    } else if (const std::string& type = request.all_extension_numbers_of_type();
               pool.FindMessageTypeByName(type) != nullptr) {
      response.mutable_all_extension_numbers_response()->set_base_type_name(type);
    } else {
      response.mutable_error_response()->set_error_code(grpc::NOT_FOUND);
      response.mutable_error_response()->set_error_message("the server has nothing of that name");
    }
    Send(response);
    return true;
  }

  const std::vector<std::string>& services_;
};

}  // namespace

class HealthService::Watch final : public SmallStream<HealthCheckRequest> {
 public:
  Watch(HealthService& health, const grpc::CallbackServerContext& context)
      : SmallStream(health.server(), context), health_(health) {}

  // The service's lock is held.
  void Tell() {
    const HealthCheckResponse now = health_.StatusOf(service_);
    if (std::exchange(told_, now.status()) != now.status()) Send(now);
  }

 private:
  bool Receive(const HealthCheckRequest& request) override {
    const std::scoped_lock lock(health_.mutex_);
    service_ = request.service();
    health_.watches_.insert(this);
    Tell();
    return false;
  }

  void OnDone() override {
    std::unique_lock lock(health_.mutex_);
    health_.watches_.erase(this);
    lock.unlock();
    SmallStream::OnDone();
  }

  HealthService& health_;
  std::string service_;
  HealthCheckResponse::ServingStatus told_ = HealthCheckResponse::UNKNOWN;
};

HealthService::HealthService(ServerContext& server, std::vector<std::string> services)
    : GuardedService(server, kHealth), services_(std::move(services)) {
  Add("Check", &HealthService::Check, std::nullopt);
  AddStream("Watch", [this](auto* context) { return new Watch(*this, *context); });
}

void HealthService::TellWatchers() {
  const std::scoped_lock lock(mutex_);
  for (Watch* watch : watches_) watch->Tell();
}

HealthCheckResponse HealthService::StatusOf(const std::string& service) const {
  HealthCheckResponse response;
  const bool known = service.empty() || std::ranges::contains(services_, service);
  response.set_status(!known             ? HealthCheckResponse::SERVICE_UNKNOWN
                      : server().serving ? HealthCheckResponse::SERVING
                                         : HealthCheckResponse::NOT_SERVING);
  return response;
}

Status HealthService::Check(UnaryCall& call, const HealthCheckRequest& request,
                            HealthCheckResponse& response) {
  response = StatusOf(request.service());
  if (response.status() == HealthCheckResponse::SERVICE_UNKNOWN)
    return Fail(Code::kNotFound, "the server has no service of that name");
  call.End(Status());
  return {};
}

ReflectionService::ReflectionService(ServerContext& server, std::string_view version,
                                     std::vector<std::string> services)
    : GuardedService(server, Format("grpc.reflection.{}.ServerReflection", version)) {
  services.emplace_back(kHealth);
  services.emplace_back("grpc.reflection.v1.ServerReflection");
  AddStream("ServerReflectionInfo", [&server, services = std::move(services)](auto* context) {
    return new Reflection(server, *context, services);
  });
}

}  // namespace rondo
