// The stages of a pipeline. Each says what it makes of its inputs' sizes and times, and then adds
// its nodes to a graph. They throw graph::BuildError, with the cause and the remedy.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "rondo/v1/config.pb.h"
#include "server/loader/onnx/import/emitter.h"
#include "server/model/differentiable.h"
#include "server/model/pipeline.h"

namespace rondo::pipeline {

using graph::Value;
using onnx::lowering::Emitter;
using onnx::lowering::Reject;
using Members = std::span<const std::shared_ptr<const Model>>;

inline constexpr int64_t kMostStages = 256;  // With those of the pipelines within it.

// How frames were cut from audio.
struct Framing {
  int64_t bins() const { return fft_size / 2 + 1; }

  int64_t size = 0;
  int64_t fft_size = 0;  // Zero where they were not transformed.
  std::string window = "none";
};

// What passes from stage to stage. In a graph it is [rows, width].
struct Signal {
  bool is_audio() const { return !framing; }
  // "audio at 16000 Hz" and so on.
  std::string Text() const;

  Pipeline::Timing timing;
  int64_t width = 1;
  std::optional<Framing> framing;
};

// What a stage adds its nodes to.
struct Context {
  Emitter& b;
  // For gradients: every weight by its name, and the key of random numbers. Otherwise null.
  const std::map<std::string, Value>* weights = nullptr;
  Value key;
};

struct Stage {
  // Gives the results for any number of rows, and replaces the states by their next values.
  using Build = std::function<std::vector<Value>(const Context&, std::span<const Value> inputs,
                                                 std::span<Value> states)>;

  // All that decides what it computes. The hash covers it, so its form never changes.
  std::string identity;
  std::vector<Signal> results;
  Build build;
  std::vector<StatePort> states;
  int64_t unit = 1;  // A step has a multiple of so many samples, at its input's rate.
  std::vector<std::string> result_names;  // Of a model.
  std::map<std::string, Differentiable::Weight> weights;
};

// Of audio.
Stage Resample(const Signal& in, int64_t rate);
Stage Frame(const Signal& in, const v1::FrameConfig& config);
Stage Stft(const Signal& in, const v1::FrameConfig& config);

// Of frames or spectra.
Stage OverlapAdd(const Signal& in);
Stage Istft(const Signal& in);
Stage InverseDft(const Signal& in);
Stage Magnitude(const Signal& in, const v1::MagnitudeConfig& config);
Stage Mel(const Signal& in, const v1::MelConfig& config);

// Of either.
Stage Log(const Signal& in, const v1::LogConfig& config);
Stage Delay(const Signal& in, int64_t rows);
Stage Multiply(const Signal& a, const Signal& b);

// Its weights' names begin with `prefix`. The model is no pipeline.
Stage CallModel(std::span<const Signal> in, const std::shared_ptr<const Model>& model,
                std::optional<int64_t> delay, const std::string& prefix);

// "stage 2 (stft)" and so on.
std::string Describe(const v1::StageConfig& stage, int number);

// For the stages themselves.

template <typename T>
T OrThrow(Result<T> result) {
  if (!result) throw graph::BuildError{result.error()};
  if constexpr (!std::is_void_v<T>) return *std::move(result);
}

void CheckJoinsGraph(const Model& model);
// A stage that has the states of that signature and the weights of the model's file, and no more.
Stage StageOfFile(const Model& model, const Signature& signature, const std::string& prefix);
// For gradients: what the model's graph takes after its states.
std::vector<Value> WeightsAndKey(const Context& context, const Model& model,
                                 const std::string& prefix);
// The part of CallModel for a bare stack, of rows that have its width.
Stage CallStack(std::shared_ptr<const Model> model, const std::string& prefix);
// A stage with one input, one result and no state.
Stage Plain(std::string identity, Signal result,
            std::function<Value(Emitter&, const Value&)> build);
// Runs `second` on the one result of `first`.
Stage Chain(Stage first, Stage second);
StatePort ZeroState(Shape shape);
void CheckRange(std::string_view key, int64_t value, int64_t least, int64_t most);
// Periodic.
std::vector<double> Window(const Framing& framing);
Value Constant(Emitter& b, const Shape& shape, std::span<const double> values);

}  // namespace rondo::pipeline
