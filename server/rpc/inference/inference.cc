#include "server/rpc/inference/inference.h"

#include <algorithm>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "proto/inference_types.h"
#include "server/model/audio_chunks.h"
#include "server/model/call.h"
#include "server/model/rearrange.h"
#include "server/rpc/inference/membership.h"
#include "server/rpc/inference/shared_memory.h"
#include "server/rpc/inference/triton_tensors.h"
#include "server/runtime/streams/frames.h"
#include "server/runtime/streams/joined_tensors.h"

namespace rondo {
namespace {

using inference::ModelInferRequest;

Status CheckVersion(const Model& model, std::string_view wanted) {
  if (wanted.empty() || wanted == std::to_string(model.version)) return {};
  return Fail(Code::kNotFound, "the sequence is on version {} of model {}, not on {}",
              model.version, Quoted(model.name), Quoted(wanted));
}

// Those that would change the answer. Any other is a caller's own.
Status RefuseUnsupported(const InferParameters& parameters) {
  for (const auto& [name, value] : parameters) {
    const bool set = value.int64_param() != 0 || value.uint64_param() != 0;
    if (set && (name == "classification" || name == "priority" || name == "timeout")) {
      return Fail(Code::kUnimplemented, R"(the parameter "{}" is not supported{})", name,
                  name == "timeout" ? "; set the call's deadline" : "");
    }
  }
  return {};
}

// The values of the one field that suits the type, as they lie in the message.
Result<TensorView> TypedContents(const std::string& label, DType type,
                                 const inference::InferTensorContents& contents) {
  const auto view = [](DType own, const auto& field) {
    return TensorView{own,
                      {field.size()},
                      {reinterpret_cast<const char*>(field.data()),
                       static_cast<size_t>(field.size() * SizeOf(own))}};
  };
  if (type == DType::kF32) return view(type, contents.fp32_contents());
  if (type == DType::kF64) return view(type, contents.fp64_contents());
  if (type == DType::kI64) return view(type, contents.int64_contents());
  if (type == DType::kBool) return view(type, contents.bool_contents());
  if (IsFloat(type))
    return Invalid("{} is {}, which travels only in raw_input_contents", label,
                   InferenceName(type));
  return type == DType::kU8 ? view(DType::kI32, contents.uint_contents())
                            : view(DType::kI32, contents.int_contents());
}

class Inference {
 public:
  Inference(const ModelInferRequest& request, inference::ModelInferResponse& response,
            std::function<bool()> abandoned)
      : request_(request), response_(response), abandoned_(std::move(abandoned)) {}

  Status Read(const ServerContext& server, const std::string& caller, std::string_view peer) {
    RONDO_TRY(RefuseUnsupported(request_.parameters()));
    const auto locate = [&](std::string_view kind, const auto& tensor, Slices& slices) -> Status {
      if (tensor.parameters().empty()) return {};
      RONDO_TRY(RefuseUnsupported(tensor.parameters()));
      const std::string label = Format("{} {}", kind, Quoted(tensor.name()));
      RONDO_ASSIGN(auto slice, FindSlice(server, caller, peer, label, tensor.parameters()));
      if (slice && !slices.emplace(tensor.name(), *std::move(slice)).second)
        return Invalid("{} comes twice", label);
      return {};
    };
    for (const auto& output : request_.outputs()) {
      RONDO_TRY(locate("output", output, shared_outputs_));
      wanted_.push_back(output.name());
    }
    for (const auto& input : request_.inputs()) RONDO_TRY(locate("input", input, shared_inputs_));
    RONDO_TRY(CheckInputCounts(server.limits));
    for (const auto& input : request_.inputs()) {
      if (inputs_.contains(input.name()))
        return Invalid("input {} comes twice", Quoted(input.name()));
      RONDO_ASSIGN(inputs_[input.name()], ReadInput(input, "input " + Quoted(input.name())));
    }
    return {};
  }

  const NamedViews& inputs() const { return inputs_; }

  Result<Job> MakeJob(std::shared_ptr<LoadedModel> loaded, const Membership& sequence,
                      Remainder& remainder, const CallLimits& limits) {
    RONDO_TRY(CheckVersion(loaded->model(), request_.model_version()));
    response_.set_model_version(std::to_string(loaded->model().version));
    RONDO_TRY(triton_.AdaptInputs(loaded->model(), sequence, inputs_));
    model_ = &loaded->model();
    RONDO_ASSIGN(call_, Check(sequence, remainder, limits));
    return Job{.call = call_, .abandoned = abandoned_, .loaded = std::move(loaded)};
  }

  // While the job still holds the model.
  Status Write(Outcome& outcome) {
    if (framed_) JoinOutputs(*model_, outcome.tensors);
    // This comes first, since it completes a pipeline's remainder.
    Call::Outputs outputs = call_.ReadOutputs(*model_, std::move(outcome.tensors));
    // Its client may have put those regions to another use.
    if (!shared_outputs_.empty() && abandoned_())
      return Fail(Code::kCancelled, "the call was cancelled, or its deadline passed");
    for (auto& [name, tensor] : outputs) {
      triton_.AdaptOutput(name, tensor.shape);
      auto& output = *response_.add_outputs();
      output.set_name(name);
      output.set_datatype(InferenceName(tensor.type));
      output.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
      std::string& raw = *response_.add_raw_output_contents();
      if (const auto shared = shared_outputs_.find(name); shared == shared_outputs_.end()) {
        raw = std::move(tensor.bytes);
      } else if (const Status written = shared->second.Write(tensor.bytes); !written) {
        response_.clear_outputs();
        response_.clear_raw_output_contents();
        return Fail(written.error().code, "output {}: {}", Quoted(name), written.error().message);
      }
    }
    return {};
  }

 private:
  using Slices = std::map<std::string, RegionSlice>;  // By tensor.

  Result<Call> Check(const Membership& sequence, Remainder& remainder, const CallLimits& limits) {
    const Call::Place place = sequence.place();
    if (place == Call::Place::kAlone || model_->signature.frame == 0)
      return Call::CheckNamed(*model_, inputs_, std::move(wanted_), place, limits);
    if (model_->pipeline) {
      return CheckAudioRequest(*model_, inputs_, std::move(wanted_), place, sequence.end, remainder,
                               limits);
    }
    framed_ = true;
    return CheckFramedRequest(*model_, inputs_, std::move(wanted_), place, remainder, limits);
  }

  Status CheckInputCounts(const CallLimits& limits) const {
    const int raw = request_.raw_input_contents_size();
    const int64_t in_message = request_.inputs_size() - std::ssize(shared_inputs_);
    if (raw > 0 && raw != in_message) {
      return Invalid("there are {} inputs{} and {} raw_input_contents; each needs one", in_message,
                     shared_inputs_.empty() ? "" : " outside shared memory", raw);
    }
    if (shared_inputs_.empty() ||
        SharedInputBytes(request_) <=
            limits.message_bytes - static_cast<int64_t>(request_.ByteSizeLong())) {
      return {};
    }
    return Fail(Code::kResourceExhausted,
                "with its shared inputs, the request has more than {} bytes (--max-message-bytes)",
                limits.message_bytes);
  }

  // Each in its turn.
  Result<TensorView> ReadInput(const ModelInferRequest::InferInputTensor& input,
                               const std::string& label) {
    const std::optional<DType> type = ParseInferenceType(input.datatype());
    if (!type)
      return Invalid("{} has the datatype {}, which no model here takes", label,
                     Quoted(input.datatype()));
    // Enough of the shape to be refused, if it is too long.
    TensorView tensor{*type,
                      input.shape() | std::views::take(kMaxRank + 1) | std::ranges::to<Shape>()};
    if (const auto shared = shared_inputs_.find(input.name()); shared != shared_inputs_.end()) {
      if (input.contents().ByteSizeLong() > 0)
        return Invalid("{} has both contents and shared memory; send one", label);
      RONDO_TRY(CheckSize(label, tensor.type, tensor.shape, shared->second.bytes()));
      RONDO_ASSIGN(std::string copy, shared->second.Read());
      tensor.bytes = copies_.emplace_back(std::move(copy));
    } else if (request_.raw_input_contents().empty()) {
      RONDO_ASSIGN(const TensorView typed, TypedContents(label, *type, input.contents()));
      tensor.bytes =
          typed.type == *type ? typed.bytes : narrowed_.emplace_back(Converted(typed, *type)).bytes;
      if (typed.type != *type &&
          Converted(narrowed_.back().view(), typed.type).bytes != typed.bytes) {
        return Invalid("{} has a value that no {} holds", label, input.datatype());
      }
    } else if (input.contents().ByteSizeLong() == 0) {
      tensor.bytes = request_.raw_input_contents(next_raw_++);
    } else {
      return Invalid("{} has both contents and raw_input_contents; send one", label);
    }
    RONDO_TRY(CheckSize(label, tensor.type, tensor.shape, tensor.bytes.size()));
    return tensor;
  }

  const ModelInferRequest& request_;
  inference::ModelInferResponse& response_;
  std::function<bool()> abandoned_;
  NamedViews inputs_;
  TritonTensors triton_;
  int next_raw_ = 0;
  std::deque<Tensor> narrowed_;
  Slices shared_inputs_, shared_outputs_;
  std::list<std::string> copies_;  // Of the shared inputs.
  std::vector<std::string> wanted_;
  const Model* model_ = nullptr;
  bool framed_ = false;
  Call call_;
};

}  // namespace

void Infer(ServerContext& server, const std::string& caller, std::string_view peer,
           const ModelInferRequest& request, inference::ModelInferResponse& response,
           std::function<bool()> abandoned, std::function<void(const Result<Outcome>&)> done) {
  response.set_model_name(request.model_name());
  response.set_id(request.id());
  const auto inference = std::make_shared<Inference>(request, response, std::move(abandoned));
  const Result<Membership> sequence =
      Metered([&] { return inference->Read(server, caller, peer); }).and_then([&] {
        return ReadMembership(request.parameters());
      });
  if (!sequence) return done(std::unexpected(sequence.error()));
  const SequenceQueues::Key key{caller, request.model_name(), sequence->id};
  const auto finish = [inference, &server, key, done = std::move(done)](Result<Outcome> outcome) {
    Status written = outcome ? inference->Write(*outcome) : Status();
    if (written) return done(outcome);
    // Its state has moved on, so a request that came again would run twice.
    if (!key.id.empty() && written.error().code != Code::kCancelled) {
      server.sequences.Close(key);
      written.error().message += Format("; that ends sequence {}", key.id);
    }
    done(std::unexpected(written.error()));
  };
  const auto begin = [&]() -> Status {
    const auto make = [inference, &server, member = *sequence](std::shared_ptr<LoadedModel> loaded,
                                                               Remainder& remainder) {
      return Metered([&] { return inference->MakeJob(loaded, member, remainder, server.limits); });
    };
    if (sequence->start && !server.serving)
      return Fail(Code::kUnavailable, "the server is stopping; start the sequence on another");
    if (!key.id.empty()) {
      server.sequences.Submit(key, {sequence->start, sequence->end, server.quotas.Of(caller), make,
                                    finish, request.model_version()});
      return {};
    }
    RONDO_ASSIGN(const std::shared_ptr<const Version> version,
                 server.runtime.Assign({request.model_name(), request.model_version()}));
    Remainder none;
    RONDO_ASSIGN(Job job, make(version->For(inference->inputs()).Least(&Device::jobs), none));
    job.done = finish;
    return Device::Submit(std::move(job));
  };
  if (const Status begun = begin(); !begun) finish(std::unexpected(begun.error()));
}

std::optional<int64_t> VersionOf(const inference::ModelInferResponse& response) {
  if (response.model_version().empty()) return std::nullopt;
  return std::stoll(response.model_version());
}

}  // namespace rondo
