// What a model is: plain data, which nothing changes once it is loaded.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "server/model/bare_stack.h"
#include "server/model/signature.h"

namespace rondo {

namespace graph {
struct Graph;
}

struct Differentiable;
struct Pipeline;
struct TritonInterface;

// A file that ONNX Runtime runs, in another process.
struct Fallback {
  // One call of the file, whose outputs may have `most_bytes`. It gives up once `abandoned` says
  // so, and fails with kInvalidArgument where the file cannot take those inputs. Any thread may
  // call it.
  std::function<Result<std::vector<Tensor>>(std::span<const TensorView> inputs, int64_t most_bytes,
                                            const std::function<bool()>& abandoned)>
      run;
};

// A file that the engine runs. One call of the file is one step of a sequence.
struct GraphSource {
  // The graph of one call, given the shapes of the file's inputs. Any thread may call it.
  std::function<Result<graph::Graph>(std::span<const Shape> inputs)> import;
  // Shapes of the signature's inputs that it is known to take. They are compiled at load.
  std::vector<Shape> known_shapes;
  // For a call in no sequence whose shapes are past what the engine compiles.
  Fallback fallback;
};

// What a model's file says about its training.
struct TrainingNotes {
  std::set<std::string> frozen;
  std::map<std::string, std::string>
      ties;  // From another name of a weight to the one that is kept.
  // Of a bare stack: the dropout on each operation's input and on the last one's output, or none.
  std::vector<float> dropout_before, dropout_after;
  float dropout_between_layers = 0;
  std::string refusal;  // Why it would not train as its module does.
};

struct Model {
  using Computation = std::variant<BareStack, GraphSource, Fallback>;

  // These two fill in all that follows from their arguments.
  static Model Of(BareStack stack, std::string hash);
  static Model Of(Signature signature, Computation computation, std::string hash);

  bool is_stack() const { return std::holds_alternative<BareStack>(computation); }
  const BareStack& stack() const { return std::get<BareStack>(computation); }
  // Of one sequence's state, as it is stored.
  int64_t state_bytes() const { return BytesOf(identity.snapshot); }
  // What its own files describe, and so what is listed.
  const Model& as_stored() const { return stateless ? *stateless : *this; }
  // Its own, unless it is a pipeline of audio: callers know that by whole recordings.
  const Signature& callers_signature() const;
  const Signature& listed_signature() const { return as_stored().callers_signature(); }
  bool is_pipeline() const { return pipeline || !members.empty(); }
  // A well-known file trains with its config, and a causal one on whole sequences.
  const Model& as_trained() const { return expects_sequences ? *this : as_stored(); }

  std::string name;
  int64_t version = 1;
  std::string stamp;   // Of the files that it was read from.
  std::string config;  // In binary form, which its snapshots carry.
  // Whether a snapshot gave that. The hash does not cover all that a config decides.
  bool has_callers_config = false;
  Signature signature;
  Identity identity;
  Computation computation;
  DType precision = DType::kF32;  // Of its products.
  int64_t work = 1;               // The multiply-adds of a step, roughly.

  // Whether its callers are known to have the batch first, so that no layout is a safe default.
  bool batch_first = false;
  bool from_onnx = false;
  std::string engine_reason;       // Why an ONNX file has that kind of computation.
  std::vector<std::string> notes;  // What an operator should know.
  bool expects_sequences = false;
  std::string no_streams_reason;  // Of a graph with no state: why none follows from its file.
  bool mixes_steps = false;       // Whether that is for what runs along an open axis.

  // Null where it is no ONNX file, or the engine cannot take that.
  std::shared_ptr<const Differentiable> differentiable;
  // Null unless it is a pipeline of audio. Its signature and its graph are then those of a step.
  std::shared_ptr<const Pipeline> pipeline;
  std::vector<std::shared_ptr<const Model>> members;  // Of any pipeline.
  std::shared_ptr<const TritonInterface> triton;      // It may be null.
  TrainingNotes training;
  std::string module;  // What rondo.save has recorded of its arguments and results.

  // Of a well-known file whose config is not stored, or one whose states are Triton's: the model
  // without those, for calls that bring their own state. Of a causal file's step: the file as it
  // is, for calls in no sequence.
  std::shared_ptr<const Model> stateless;
};

}  // namespace rondo
