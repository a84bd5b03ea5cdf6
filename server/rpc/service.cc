#include "server/rpc/service.h"

#include <optional>
#include <utility>

#include "rondo/v1/rondo.pb.h"
#include "server/model/bindings.h"
#include "server/model/gradients/graph_pass.h"
#include "server/rpc/guarded_service.h"
#include "server/rpc/input_types.h"
#include "server/rpc/link/links.h"
#include "server/rpc/messages.h"
#include "server/rpc/model_info.h"
#include "server/rpc/shared_tensors.h"
#include "server/rpc/stream_reactor.h"

namespace rondo {
namespace {

// The metrics then count the call under that version.
Result<std::shared_ptr<const Version>> Assign(const ServerContext& server, UnaryCall& call,
                                              std::string_view model) {
  RONDO_ASSIGN(std::shared_ptr<const Version> version,
               server.runtime.Assign(ModelName::Parse(model)));
  call.set_version(version->model->version);
  return version;
}

// The version that takes a request. Its inputs by name get their ports' types, which `room` keeps.
Result<std::shared_ptr<const Version>> VersionFor(const ServerContext& server, UnaryCall& call,
                                                  const std::string& model, Request& request,
                                                  NamedTensors& room) {
  RONDO_ASSIGN(std::shared_ptr<const Version> version, Assign(server, call, model));
  if (!request.inputs) return version;
  version = version->For(*request.inputs).shared_from_this();
  RONDO_TRY(Metered(
      [&] { return ConvertToPortTypes(*version->model, server.limits, *request.inputs, room); }));
  return version;
}

// A job for the least busy device.
Result<Job> JobOf(const Version& version, const auto& check) {
  RONDO_ASSIGN(Call call, Metered(check));
  return Job{.call = std::move(call), .loaded = version.Least(&Device::jobs)};
}

Result<Call> CheckBackward(const Model& model, const Request& request, const CallLimits& limits) {
  if (!TakesGraphPass(model, request))
    return CheckStackBackward(model, request, request.inputs.has_value(), limits);
  RONDO_ASSIGN(Call call, CheckGraphPass(model, request, limits));
  RONDO_TRY(AskForGradients(model, request, call));
  return call;
}

// `write` fills in the response. It alone holds the call's blocks of shared memory, and lets go of
// them before the reply is sent, so that a caller who then drops one has its room back at once.
Status Submit(Job job, UnaryCall& call, auto write) {
  job.abandoned = [&call] { return call.cancelled(); };
  job.done = [&call, &model = job.loaded->model(),
              write = std::optional(std::move(write))](Result<Outcome> outcome) mutable {
    if (outcome && write) (*write)(model, *outcome);
    write.reset();
    call.End(outcome);
  };
  return Device::Submit(std::move(job));
}

class RondoService final : public GuardedService {
 public:
  explicit RondoService(ServerContext& server) : GuardedService(server, "rondo.v1.RondoService") {
    Add("Forward", &RondoService::Forward, Right::kInfer, Method::kForward);
    Add("Backward", &RondoService::Backward, Right::kGradients, Method::kBackward);
    Add("Infer", &RondoService::Infer, Right::kInfer, Method::kInfer);
    Add("ListModels", &RondoService::ListModels, Right::kAny);
    Add("ShareMemory", &RondoService::ShareMemory, Right::kInfer);
    AddStream("Stream", [&server](auto* context) { return StartStreamReactor(server, *context); });
  }

 private:
  Status Forward(UnaryCall& call, const v1::ForwardRequest& request,
                 v1::ForwardResponse& response) {
    call.set_model(ModelName::Parse(request.model()).model);
    RONDO_ASSIGN(const auto version, Assign(server(), call, request.model()));
    const Model& model = *version->model;
    RONDO_ASSIGN(auto shared, SharedTensors::Of(server(), call.caller(), request));
    RONDO_ASSIGN(const Request read, ReadRequest(request, shared->finder()));
    RONDO_TRY(CheckLayout(model, request.batch_first(), request.time_first()));
    bool keeps = request.keep_tape() && MayKeepTape(call, model, read);
    RONDO_ASSIGN(Job job, JobOf(*version, [&]() -> Result<Call> {
                   RONDO_ASSIGN(Call plain, Call::Check(model, read, server().limits));
                   keeps = keeps && (model.is_stack() || plain.tokens > 0);
                   return keeps && !model.is_stack() ? CheckGraphPass(model, read, server().limits)
                                                     : plain;
                 }));
    const auto tape = keeps ? std::make_shared<Tape>(job.loaded, job.call) : nullptr;
    if (model.is_stack()) shared->PlaceY(job.call);
    return Submit(std::move(job), call,
                  [&, this, tape, shared = std::move(shared)](const Model& own, Outcome& outcome) {
                    WriteResponse(own, outcome, response);
                    shared->Place(response);
                    if (tape) response.set_tape(server().tapes.Keep(call.caller(), tape));
                  });
  }

  Status Backward(UnaryCall& call, const v1::BackwardRequest& request,
                  v1::BackwardResponse& response) {
    call.set_model(ModelName::Parse(request.model()).model);
    RONDO_ASSIGN(auto shared, SharedTensors::Of(server(), call.caller(), request));
    RONDO_ASSIGN(Request read, ReadRequest(request, shared->finder()));
    const auto converted = std::make_shared<NamedTensors>();
    Job job;
    std::shared_ptr<Tape> tape;
    if (request.tape().empty()) {
      RONDO_ASSIGN(const auto version,
                   VersionFor(server(), call, request.model(), read, *converted));
      const Model& model = *version->model;
      if (!read.inputs) RONDO_TRY(CheckLayout(model, request.batch_first(), request.time_first()));
      RONDO_ASSIGN(job,
                   JobOf(*version, [&] { return CheckBackward(model, read, server().limits); }));
    } else {
      RONDO_ASSIGN(std::tie(tape, job.call),
                   server().tapes.Spend(call.caller(), request.tape(), request.model(),
                                        std::move(read), server().limits));
      job.loaded = tape->loaded();
      call.set_version(job.loaded->model().version);
    }
    const bool renames = job.call.by_name && !job.call.graph_pass;
    return Submit(std::move(job), call,
                  [&response, tape, converted, renames, shared = std::move(shared)](
                      const Model& model, Outcome& outcome) {
                    if (renames) NameGradients(outcome.tensors);
                    WriteResponse(model, outcome, response);
                    shared->Place(*response.mutable_gradients());
                  });
  }

  Status Infer(UnaryCall& call, const v1::InferRequest& request, v1::InferResponse& response) {
    call.set_model(ModelName::Parse(request.model()).model);
    RONDO_ASSIGN(auto shared, SharedTensors::Of(server(), call.caller(), request));
    Request read;
    RONDO_ASSIGN(read.inputs, ViewsOf("input", request.inputs(), shared->finder()));
    const auto converted = std::make_shared<NamedTensors>();
    RONDO_ASSIGN(const auto version, VersionFor(server(), call, request.model(), read, *converted));
    const Model& model = *version->model;
    const bool keeps = request.keep_tape() && MayKeepTape(call, model, read);
    const bool gives_states =
        request.next_states() && model.expects_sequences && !model.signature.states.empty();
    RONDO_ASSIGN(Job job, JobOf(*version, [&]() -> Result<Call> {
                   if (!TakesGraphPass(model, read) || !(keeps || gives_states))
                     return Call::CheckNamed(model, read.inputs.value(), {}, Call::Place::kAlone,
                                             server().limits);
                   RONDO_ASSIGN(Call pass, CheckGraphPass(model, read, server().limits));
                   if (gives_states) AskForNextStates(pass);
                   return pass;
                 }));
    const auto tape = keeps ? std::make_shared<Tape>(job.loaded, job.call) : nullptr;
    const Call named = job.call;
    return Submit(std::move(job), call,
                  [&, this, named, converted, tape, shared = std::move(shared)](const Model& own,
                                                                                Outcome& outcome) {
                    WriteResponse(own, named, outcome, response);
                    shared->Place(*response.mutable_outputs());
                    if (tape) response.set_tape(server().tapes.Keep(call.caller(), tape));
                  });
  }

  // Only a caller who could spend a tape gets one.
  static bool MayKeepTape(UnaryCall& call, const Model& model, const Request& request) {
    return CheckHasGradients(model) && (model.differentiable || !TakesGraphPass(model, request)) &&
           call.Check(Right::kGradients);
  }

  Status ListModels(UnaryCall& call, const v1::ListModelsRequest& /*request*/,
                    v1::ListModelsResponse& response) {
    DescribeModels(server().runtime, *response.mutable_models());
    call.End(Status());
    return {};
  }

  Status ShareMemory(UnaryCall& call, const v1::ShareMemoryRequest& /*request*/,
                     v1::ShareMemoryResponse& response) {
    if (server().links == nullptr) {
      return Fail(Code::kFailedPrecondition,
                  "shared memory is not allowed here (--allow-shared-memory); use gRPC");
    }
    server().links->Invite(call.caller(), response);
    call.End(Status());
    return {};
  }
};

}  // namespace

std::unique_ptr<grpc::Service> MakeRondoService(ServerContext& server) {
  return std::make_unique<RondoService>(server);
}

}  // namespace rondo
