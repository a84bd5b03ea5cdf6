#include "server/rpc/service.h"

#include <utility>

#include "rondo/v1/rondo.pb.h"
#include "server/rpc/guarded_service.h"
#include "server/rpc/input_types.h"
#include "server/rpc/messages.h"
#include "server/rpc/model_info.h"
#include "server/rpc/stream_reactor.h"

namespace rondo {
namespace {

// A job for the least busy device of the request's model.
Result<Job> JobOf(const ServerContext& server, const auto& message) {
  RONDO_ASSIGN(const std::shared_ptr<const Version> version, server.runtime.Find(message.model()));
  RONDO_ASSIGN(const Request request, ReadRequest(message));
  RONDO_TRY(CheckLayout(*version->model, message.batch_first(), message.time_first()));
  RONDO_ASSIGN(Call call,
               Metered([&] { return Call::Check(*version->model, request, server.limits); }));
  return Job{.call = std::move(call), .loaded = version->Least(&Device::jobs)};
}

// `write` fills in the response.
Status Submit(Job job, UnaryCall& call, const auto& write) {
  job.abandoned = [&call] { return call.cancelled(); };
  job.done = [&call, &model = job.loaded->model(), write](Result<Outcome> outcome) {
    if (outcome) write(model, *outcome);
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
    AddStream("Stream", [&server](auto* context) { return StartStreamReactor(server, *context); });
  }

 private:
  Status Forward(UnaryCall& call, const v1::ForwardRequest& request,
                 v1::ForwardResponse& response) {
    call.set_model(request.model());
    RONDO_ASSIGN(Job job, JobOf(server(), request));
    // Only a caller who could spend a tape gets one.
    const bool keeps =
        request.keep_tape() && job.loaded->model().is_stack() && call.Check(Right::kGradients);
    const auto tape = keeps ? std::make_shared<Tape>(job.loaded, job.call) : nullptr;
    return Submit(std::move(job), call, [&, this, tape](const Model& model, Outcome& outcome) {
      WriteResponse(model, outcome, response);
      if (tape) response.set_tape(server().tapes.Keep(call.caller(), tape));
    });
  }

  Status Backward(UnaryCall& call, const v1::BackwardRequest& request,
                  v1::BackwardResponse& response) {
    call.set_model(request.model());
    Job job;
    std::shared_ptr<Tape> tape;
    if (request.tape().empty()) {
      RONDO_ASSIGN(job, JobOf(server(), request));
    } else {
      RONDO_ASSIGN(Request read, ReadRequest(request));
      RONDO_ASSIGN(std::tie(tape, job.call),
                   server().tapes.Spend(call.caller(), request.tape(), request.model(),
                                        std::move(read), server().limits));
      job.loaded = tape->loaded();
    }
    return Submit(std::move(job), call, [&response, tape](const Model& model, Outcome& outcome) {
      WriteResponse(model, outcome, response);
    });
  }

  Status Infer(UnaryCall& call, const v1::InferRequest& request, v1::InferResponse& response) {
    call.set_model(request.model());
    RONDO_ASSIGN(const auto served, server().runtime.Find(request.model()));
    RONDO_ASSIGN(NamedViews inputs, ViewsOf("input", request.inputs()));
    const Version* version = &served->For(inputs);
    const auto converted = std::make_shared<NamedTensors>();
    RONDO_ASSIGN(const Call named, Metered([&]() -> Result<Call> {
                   const CallLimits& limits = server().limits;
                   RONDO_TRY(ConvertToPortTypes(*version->model, limits, inputs, *converted));
                   return Call::CheckNamed(*version->model, inputs, {}, Call::Place::kAlone,
                                           limits);
                 }));
    return Submit({.call = named, .loaded = version->Least(&Device::jobs)}, call,
                  [named, converted, &response](const Model& model, Outcome& outcome) {
                    WriteResponse(model, named, outcome, response);
                  });
  }

  Status ListModels(UnaryCall& call, const v1::ListModelsRequest& /*request*/,
                    v1::ListModelsResponse& response) {
    DescribeModels(server().runtime, *response.mutable_models());
    call.End(Status());
    return {};
  }
};

}  // namespace

std::unique_ptr<grpc::Service> MakeRondoService(ServerContext& server) {
  return std::make_unique<RondoService>(server);
}

}  // namespace rondo
