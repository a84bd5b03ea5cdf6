// A byte that picks a method, and then its request, which is checked and run.
#include <future>

#include "fuzz/harness.h"
#include "server/model/bindings.h"
#include "server/model/gradients/graph_pass.h"
#include "server/rpc/inference/inference.h"
#include "server/rpc/input_types.h"
#include "server/rpc/messages.h"

namespace rondo::fuzz {
namespace {

// As service.cc has it.
Result<Call> Check(const Model& model, const Request& request) {
  const CallLimits& limits = Server().limits;
  if (request.pass == Pass::kForward) return Call::Check(model, request, limits);
  if (!TakesGraphPass(model, request))
    return CheckStackBackward(model, request, request.inputs.has_value(), limits);
  RONDO_ASSIGN(Call call, CheckGraphPass(model, request, limits));
  return AskForGradients(model, request, call).transform([&] { return call; });
}

Status Run(const auto& message) {
  RONDO_ASSIGN(const auto version, Server().runtime.Find(message.model()));
  RONDO_ASSIGN(const Request request, ReadRequest(message));
  RONDO_ASSIGN(const Call call, Check(*version->model, request));
  RONDO_ASSIGN(const Outcome outcome, Device::Await(call, version->Least(&Device::jobs)));
  for (const auto& [name, tensor] : outcome.tensors) {
    Expect(CheckSize(name, tensor.type, tensor.shape, tensor.bytes.size()).has_value() &&
               (TakesGraphPass(*version->model, request) || tensor.shape == call.outputs.at(name)),
           "a reply has the shapes that its check found");
  }
  return {};
}

Status Run(const v1::InferRequest& request) {
  RONDO_ASSIGN(const auto served, Server().runtime.Find(request.model()));
  RONDO_ASSIGN(NamedViews inputs, ViewsOf("input", request.inputs()));
  const Version& version = served->For(inputs);
  NamedTensors converted;
  RONDO_TRY(ConvertToPortTypes(*version.model, Server().limits, inputs, converted));
  RONDO_ASSIGN(const Call call,
               Call::CheckNamed(*version.model, inputs, {}, Call::Place::kAlone, Server().limits));
  RONDO_ASSIGN(Outcome outcome, Device::Await(call, version.Least(&Device::jobs)));
  v1::InferResponse response;
  WriteResponse(*version.model, call, outcome, response);
  return {};
}

Status Run(const inference::ModelInferRequest& request) {
  inference::ModelInferResponse response;
  const auto promise = std::make_shared<std::promise<Status>>();
  Server().sequences.ExpireIdle();
  Infer(
      Server(), "", "", request, response, [] { return false; },
      [promise](const Result<Outcome>& outcome) {
        promise->set_value(outcome.transform([](auto&) {}));
      });
  return promise->get_future().get();
}

// Here `trainer` names the model of a new one.
Status Run(const v1::StepRequest& message) {
  RONDO_ASSIGN(const auto version, Server().runtime.Find(message.trainer()));
  RONDO_ASSIGN(TrainerState state,
               Trainer::Begin(*version->model, OptimizerSettings::Of("adam"), {}, std::nullopt));
  RONDO_ASSIGN(Trainer trainer, Trainer::Create(*version, std::move(state)));
  RONDO_ASSIGN(StepRequest step, ReadRequest(message));
  RONDO_TRY(trainer.Step(step, Server().limits));
  ++step.step;
  return trainer.Step(step, Server().limits).transform([](const Outcome&) {});
}

auto WithBlank(char method, const auto& use) {
  if (method == 'F') return use(v1::ForwardRequest());
  if (method == 'B') return use(v1::BackwardRequest());
  if (method == 'N') return use(v1::InferRequest());
  return method == 'S' ? use(v1::StepRequest()) : use(inference::ModelInferRequest());
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  return Replace({data, room}, size, seed, [](const std::string& input, Random& random) {
    if (input.empty()) return input;
    return input[0] + WithBlank(input[0], [&](Message&& blank) {
             return MutatedAs(std::move(blank), input.substr(1), random, MendTensor);
           });
  });
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  Server();
  if (size == 0) return 0;
  WithBlank(data[0], [&](auto message) {
    if (!message.ParseFromString({data + 1, size - 1})) return;
    if (const Status status = Run(message); !status) ExpectClear(status.error());
  });
  return 0;
}

}  // namespace rondo::fuzz
