// One caller's own sequence, whose requests share messages with those of other callers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "client/cpp/stream.h"

namespace rondo {

class SequenceBatcher;
struct SequenceRecord;

// A sequence begins from the model's first state, from h0 and c0, from inputs or from a snapshot.
struct SequenceOptions {
  std::optional<TensorView> h0, c0;  // [layers, 1, hidden].
  NamedViews inputs;                 // Held inputs and first states.
  std::optional<v1::Snapshot> snapshot;
  StreamOptions stream;     // Sequences share messages where these are equal.
  int64_t sample_rate = 0;  // Of a pipeline's audio. Zero means the pipeline's own.
};

struct FeedOptions {
  bool reset = false;  // First goes back to the model's first state.
  int64_t steps = 1;   // Of inputs by name, which are joined along the first axis.
};

// Its state is on the server, and it resumes as a Stream does. Any thread may call it. Its requests
// take effect in the order of their calls, and one that fails has changed nothing.
class Sequence {
 public:
  // It runs as a Stream's does, or at once where the chunk cannot be sent. It may feed with a
  // callback, and close or destroy a sequence, but must not wait for a reply.
  template <typename T>
  using Callback = std::move_only_function<void(Result<T>)>;

  Sequence(Sequence&&) noexcept = default;
  Sequence& operator=(Sequence&& other) noexcept;
  ~Sequence() { Close(); }

  // As Stream::Feed.
  Result<Tensor> Feed(const TensorView& x, const FeedOptions& options = {});
  Result<NamedTensors> Feed(const NamedViews& inputs, const FeedOptions& options = {});
  // These copy the chunk. Outside a callback, they first wait while many others have no reply.
  void Feed(const TensorView& x, const FeedOptions& options, Callback<Tensor> done);
  void Feed(const NamedViews& inputs, const FeedOptions& options, Callback<NamedTensors> done);

  Result<v1::Snapshot> Export();

  // Ends the sequence after its earlier requests, and gives a pipeline's tail, which Close drops.
  // Its audio has the type of the last chunk.
  Result<NamedTensors> Finish();
  void Finish(Callback<NamedTensors> done);

  // Ends the sequence once its earlier requests have their replies. Outside a callback it waits for
  // those, and then up to a second for the server.
  void Close();

 private:
  friend class Client;

  static Result<Sequence> Open(std::shared_ptr<SequenceBatcher> batcher,
                               const SequenceOptions& options);
  Sequence(std::shared_ptr<SequenceBatcher> batcher, std::shared_ptr<SequenceRecord> record);

  std::shared_ptr<SequenceBatcher> batcher_;
  std::shared_ptr<SequenceRecord> record_;
};

}  // namespace rondo
