// Calls a real server through the C++ client, for tests/test_cpp_client.py to check the results:
//
//   run_client tapes|named-tapes|training|named-training|sequences|pipeline ADDRESSES MODEL IN OUT
//
// IN has x, dy and targets. OUT gets each result's tensors, as "RESULT/NAME".
// The calls named quick-start are the manual's. They take x and mix, and name their own models.
#include <cstdio>
#include <future>
#include <latch>
#include <print>

#include "client/cpp/client.h"
#include "files/safetensors.h"

namespace rondo {
namespace {

Result<NamedTensors> QuickStart(std::string_view addresses, const NamedTensors& in) {
  const int64_t steps = in.at("x").shape[0], batch = in.at("x").shape[1];
  const std::vector<float> features = in.at("x").view().ToFloats();
  const Tensor& frame = in.at("mix");
#include "client/cpp/quick_start.inc"
  RONDO_TRY(reply);
  if (outputs) outputs->emplace("y", reply->y);
  return outputs;
}

class Calls {
 public:
  Calls(std::string_view addresses, std::string_view model, const NamedTensors& in)
      : client_(addresses),
        model_(model),
        x_(in.at("x").view()),
        dy_(in.at("dy").view()),
        targets_(in.at("targets").view()) {}

  Result<NamedTensors> Run(std::string_view which) {
    if (which == "tapes") return Tapes().transform([&] { return out_; });
    if (which == "named-tapes") return NamedTapes().transform([&] { return out_; });
    if (which == "training") return Training().transform([&] { return out_; });
    if (which == "named-training") return NamedTraining().transform([&] { return out_; });
    if (which == "sequences") return Sequences().transform([&] { return out_; });
    if (which == "pipeline") return Pipeline().transform([&] { return out_; });
    if (which == "blocked-callbacks") return BlockedCallbacks().transform([&] { return out_; });
    return Invalid("there are no calls named {}", which);
  }

 private:
  Status Tapes() {
    RONDO_ASSIGN(const ForwardReply forward,
                 client_.Forward(model_, {.x = x_}, {.keep_tape = true}));
    Record("forward", {{"y", forward.y}});
    const Tape tape = forward.tape.value_or(Tape());
    RONDO_ASSIGN(const BackwardReply backward, client_.Backward(tape, {.dy = dy_}));
    Record("tape", backward.gradients);
    return CheckGone(client_.Backward(tape, {.dy = dy_}));
  }

  Status NamedTapes() {
    RONDO_ASSIGN(const InferReply forward, client_.Infer(model_, {{"x", x_}}, {.keep_tape = true}));
    Record("forward", forward.outputs);
    const Tape tape = forward.tape.value_or(Tape());
    RONDO_ASSIGN(const BackwardReply taped, client_.Backward(tape, {{"y", dy_}}));
    Record("tape", taped.gradients);
    RONDO_ASSIGN(const BackwardReply again,
                 client_.Backward(model_, {{"x", x_}}, {{"y", dy_}}, {"grad.x"}));
    Record("inputs", again.gradients);
    return CheckGone(client_.Backward(tape, {{"y", dy_}}));
  }

  // The second step is taken by a trainer that is resumed, and then found in the list.
  Status Training() {
    const Optimizer adamw{.kind = "adamw",
                          .learning_rate = 0.01,
                          .beta1 = 0.8,
                          .beta2 = 0.9,
                          .epsilon = 1e-3,
                          .weight_decay = 0.5,
                          .clip_norm = 0.1};
    RONDO_ASSIGN(Trainer first, client_.CreateTrainer(model_, adamw, {.frozen = {"bias_hh_l0"}}));
    RONDO_ASSIGN(const StepReply step,
                 first.Step({.x = x_}, {v1::LOSS_MEAN_SQUARED_ERROR, targets_}));
    Record("loss", {{"mse", Scalar(step.loss.value_or(-1))}});
    RONDO_ASSIGN(const int64_t saved, first.SaveCheckpoint("first"));
    RONDO_TRY(first.Delete());
    RONDO_TRY(CheckGone(first.Weights()));

    RONDO_TRY(client_.ResumeTrainer(model_, "first"));
    RONDO_ASSIGN(std::vector<Trainer> all, client_.ListTrainers());
    if (all.size() != 1) return Invalid("{} trainers are listed", all.size());
    RONDO_TRY(all[0].Step({.x = x_}, {.dy = dy_}, {.learning_rate = 0.05}));
    Record("count", {{"saved", Scalar(saved)}, {"steps", Scalar(all[0].info().steps())}});
    return Publish(all[0]);
  }

  Status NamedTraining() {
    RONDO_ASSIGN(Trainer trainer,
                 client_.CreateTrainer(
                     model_, {.kind = "sgd", .learning_rate = 0.1, .momentum = 0.9}, {.seed = 5}));
    const NamedViews inputs = {{"x", x_}};
    RONDO_ASSIGN(const StepReply huber, trainer.Step(inputs, {.kind = v1::LOSS_HUBER,
                                                              .targets = targets_,
                                                              .output = "y",
                                                              .huber_delta = 0.5}));
    // One target for the two values of each row of y.
    TensorView one = targets_;
    one.shape.pop_back();
    one.bytes.remove_suffix(one.bytes.size() / 2);
    RONDO_ASSIGN(const StepReply quantile, trainer.Step(inputs, {.kind = v1::LOSS_QUANTILE,
                                                                 .targets = one,
                                                                 .output = "y",
                                                                 .quantiles = {0.1, 0.8}}));
    Record("loss", {{"huber", Scalar(huber.loss.value_or(-1))},
                    {"quantile", Scalar(quantile.loss.value_or(-1))}});
    RONDO_ASSIGN(const NamedTensors outputs, trainer.Forward(inputs, {.training = true}));
    Record("forward", outputs);
    RONDO_TRY(trainer.Step(inputs, {{"y", dy_}}));
    Record("count",
           {{"seed", Scalar(trainer.info().seed())}, {"steps", Scalar(trainer.info().steps())}});
    return Publish(trainer);
  }

  // Each stream's callback blocks until all streams have had their replies.
  Status BlockedCallbacks() {
    constexpr int kStreams = 16;  // More than have a link each.
    const int64_t width = x_.shape[2];
    const TensorView step{x_.type, {1, width}, x_.bytes.substr(0, width * SizeOf(x_.type))};
    std::latch all_answered(kStreams);
    std::vector<Result<StreamReply>> replies(kStreams);
    {
      std::vector<Stream> streams;
      streams.reserve(kStreams);
      for (Result<StreamReply>& reply : replies) {
        streams.push_back(client_.OpenStream(model_));
        streams.back().Send({.opens = {0}, .chunks = {{0, 1}}, .x = step},
                            [&](Result<StreamReply> own) {
                              reply = std::move(own);
                              all_answered.arrive_and_wait();
                            });
      }
    }
    for (size_t index = 0; index < replies.size(); ++index) {
      RONDO_TRY(replies[index]);
      Record(Format("stream{}", index), {{"y", replies[index]->y.value_or(Tensor())}});
    }
    return {};
  }

  // Each row of x is a sequence on a thread of its own.
  Status Sequences() {
    std::vector<std::future<Result<NamedTensors>>> rows;
    rows.reserve(x_.shape[1]);
    for (int64_t row = 0; row < x_.shape[1]; ++row)
      rows.push_back(std::async(std::launch::async, &Calls::FeedRow, this, row));
    for (size_t row = 0; row < rows.size(); ++row) {
      RONDO_ASSIGN(const NamedTensors outputs, rows[row].get());
      Record(Format("row{}", row), outputs);
    }
    return {};
  }

  // Feeds the row as x from a state of dy, and then by name after a reset.
  Result<NamedTensors> FeedRow(int64_t row) const {
    const int64_t steps = x_.shape[0], width = x_.shape[2], hidden = dy_.shape[2];
    const int64_t bytes = width * SizeOf(x_.type), state_bytes = hidden * SizeOf(dy_.type);
    Tensor x{x_.type, {steps, width}};
    for (int64_t step = 0; step < steps; ++step)
      x.bytes += x_.bytes.substr((step * x_.shape[1] + row) * bytes, bytes);
    const TensorView h0{dy_.type, {1, 1, hidden}, dy_.bytes.substr(row * state_bytes, state_bytes)};
    RONDO_ASSIGN(Sequence sequence, client_.OpenSequence(model_, {.h0 = h0}));
    RONDO_ASSIGN(const Tensor y, sequence.Feed(x.view()));
    x.shape = {steps, 1, width};
    RONDO_ASSIGN(NamedTensors outputs,
                 sequence.Feed(NamedViews{{"x", x.view()}}, {.reset = true, .steps = steps}));
    outputs["from_h0"] = y;
    return outputs;
  }

  // Feeds x as audio at 8 kHz, in chunks that grow, to a sequence and to a stream.
  Status Pipeline() {
    RONDO_ASSIGN(Sequence sequence, client_.OpenSequence(model_, {.sample_rate = 8000}));
    Stream stream = client_.OpenStream(model_);
    RONDO_TRY(stream.Open(7, 8000));
    std::string_view rest = x_.bytes;
    for (int64_t samples = 0; !rest.empty(); samples += 37) {
      const std::string_view bytes = rest.substr(0, samples * SizeOf(x_.type));
      rest.remove_prefix(bytes.size());
      const NamedViews chunk = {{"audio", {x_.type, {std::ssize(bytes) / SizeOf(x_.type)}, bytes}}};
      RONDO_TRY(Append("sequence", sequence.Feed(chunk)));
      RONDO_TRY(Append("stream", stream.Feed(7, chunk)));
    }
    RONDO_TRY(Append("sequence", sequence.Finish()));
    return Append("stream", stream.Finish(7, x_.type));
  }

  Status Append(std::string_view result, const Result<NamedTensors>& outputs) {
    RONDO_TRY(outputs);
    for (const auto& [name, rows] : *outputs) {
      const auto [all, first] = out_.try_emplace(Format("{}/{}", result, name), rows);
      if (first) continue;
      all->second.shape[0] += rows.shape[0];
      all->second.bytes += rows.bytes;
    }
    return {};
  }

  Status Publish(Trainer& trainer) {
    RONDO_ASSIGN(const NamedTensors weights, trainer.Weights());
    Record("weights", weights);
    RONDO_ASSIGN(const int64_t version, trainer.Publish());
    Record("count", {{"version", Scalar(version)}});
    return trainer.Delete();
  }

  static Status CheckGone(const auto& result) {
    if (!result && result.error().code == Code::kNotFound) return {};
    return Invalid("a call should have given NOT_FOUND");
  }

  static Tensor Scalar(auto number) {
    const auto value = static_cast<float>(number);
    return Tensor::FromFloats({}, {&value, 1});
  }

  void Record(const std::string& result, const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) out_[Format("{}/{}", result, name)] = tensor;
  }

  const Client client_;
  const std::string model_;
  const TensorView x_, dy_, targets_;
  NamedTensors out_;
};

Status Run(const std::vector<std::string>& arguments) {
  if (arguments.size() != 5) return Invalid("usage: run_client CALLS ADDRESSES MODEL IN OUT");
  RONDO_ASSIGN(const NamedTensors in, ReadSafetensors(arguments[3]));
  RONDO_ASSIGN(const NamedTensors out,
               arguments[0] == "quick-start"
                   ? QuickStart(arguments[1], in)
                   : Calls(arguments[1], arguments[2], in).Run(arguments[0]));
  return WriteSafetensors(arguments[4], out);
}

}  // namespace
}  // namespace rondo

int main(int argc, char** argv) {
  const rondo::Status status = rondo::Run({argv + 1, argv + argc});
  if (!status) std::println(stderr, "{}", status.error().message);
  return status ? 0 : 1;
}
