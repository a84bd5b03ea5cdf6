#include "server/rpc/service.h"

#include <utility>

#include "rondo/v1/rondo.grpc.pb.h"
#include "server/rpc/input_types.h"
#include "server/rpc/messages.h"
#include "server/rpc/model_info.h"
#include "server/rpc/stream_reactor.h"
#include "server/rpc/unary_call.h"

namespace rondo {
namespace {

// A job for the least busy device of the request's model.
Result<Job> JobOf(const ServerContext& server, const auto& message) {
  RONDO_ASSIGN(const std::shared_ptr<const Version> version, server.runtime.Find(message.model()));
  RONDO_ASSIGN(const Request request, ReadRequest(message));
  RONDO_TRY(CheckLayout(*version->model, message.batch_first(), message.time_first()));
  RONDO_ASSIGN(Call call, Call::Check(*version->model, request, server.limits));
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

class RondoService final : public v1::RondoService::CallbackService {
 public:
  explicit RondoService(ServerContext& server) : server_(server) {}

  grpc::ServerUnaryReactor* Forward(grpc::CallbackServerContext* context,
                                    const v1::ForwardRequest* request,
                                    v1::ForwardResponse* response) override {
    const auto begin = [&](UnaryCall& call) -> Status {
      RONDO_ASSIGN(Job job, JobOf(server_, *request));
      // Only a caller who could spend a tape gets one.
      const bool keeps = request->keep_tape() && job.loaded->model().is_stack() &&
                         Admit(server_, *context, Right::kGradients);
      const auto tape = keeps ? std::make_shared<Tape>(job.loaded, job.call) : nullptr;
      return Submit(std::move(job), call, [=, this, &call](const Model& model, Outcome& outcome) {
        WriteResponse(model, outcome, *response);
        if (tape) response->set_tape(server_.tapes.Keep(call.caller(), tape));
      });
    };
    return UnaryCall::Start(server_, context, Right::kInfer, {{request->model(), Method::kForward}},
                            begin);
  }

  grpc::ServerUnaryReactor* Backward(grpc::CallbackServerContext* context,
                                     const v1::BackwardRequest* request,
                                     v1::BackwardResponse* response) override {
    const auto begin = [&](UnaryCall& call) -> Status {
      Job job;
      std::shared_ptr<Tape> tape;
      if (request->tape().empty()) {
        RONDO_ASSIGN(job, JobOf(server_, *request));
      } else {
        RONDO_ASSIGN(Request read, ReadRequest(*request));
        RONDO_ASSIGN(std::tie(tape, job.call),
                     server_.tapes.Spend(call.caller(), request->tape(), request->model(),
                                         std::move(read), server_.limits));
        job.loaded = tape->loaded();
      }
      return Submit(std::move(job), call, [response, tape](const Model& model, Outcome& outcome) {
        WriteResponse(model, outcome, *response);
      });
    };
    return UnaryCall::Start(server_, context, Right::kGradients,
                            {{request->model(), Method::kBackward}}, begin);
  }

  grpc::ServerUnaryReactor* Infer(grpc::CallbackServerContext* context,
                                  const v1::InferRequest* request,
                                  v1::InferResponse* response) override {
    const auto begin = [&](UnaryCall& call) -> Status {
      RONDO_ASSIGN(const auto served, server_.runtime.Find(request->model()));
      RONDO_ASSIGN(NamedViews inputs, ViewsOf("input", request->inputs()));
      const Version* version = &served->For(inputs);
      const auto converted = std::make_shared<NamedTensors>();
      RONDO_TRY(ConvertToPortTypes(*version->model, server_.limits, inputs, *converted));
      RONDO_ASSIGN(const Call named, Call::CheckNamed(*version->model, inputs, {},
                                                      Call::Place::kAlone, server_.limits));
      return Submit({.call = named, .loaded = version->Least(&Device::jobs)}, call,
                    [named, converted, response](const Model& model, Outcome& outcome) {
                      WriteResponse(model, named, outcome, *response);
                    });
    };
    return UnaryCall::Start(server_, context, Right::kInfer, {{request->model(), Method::kInfer}},
                            begin);
  }

  grpc::ServerBidiReactor<v1::StreamRequest, v1::StreamResponse>* Stream(
      grpc::CallbackServerContext* context) override {
    return StartStreamReactor(server_, *context);
  }

  grpc::ServerUnaryReactor* ListModels(grpc::CallbackServerContext* context,
                                       const v1::ListModelsRequest* /*request*/,
                                       v1::ListModelsResponse* response) override {
    return UnaryCall::Answer(server_, context, Right::kAny, [&](UnaryCall&) {
      DescribeModels(server_.runtime, *response->mutable_models());
      return Status();
    });
  }

 private:
  ServerContext& server_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeRondoService(ServerContext& server) {
  return std::make_unique<RondoService>(server);
}

}  // namespace rondo
