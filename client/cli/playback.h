// Plays the rows of a file as live sequences. A sequence's id is its row.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "client/cli/commands.h"

namespace rondo::cli {

// The chunks of one message: from step `first`, of the rows from `begin` to `end`.
struct Window {
  int64_t begin = 0, end = 0, first = 0;
};

// Where the steps of replies lie in a file's outputs, which have so many steps for each row.
class OutputPlaces {
 public:
  OutputPlaces() = default;
  // The file's inputs have so many steps, each with `width` values.
  OutputPlaces(const v1::ModelInfo& model, int64_t rows, int64_t steps, int64_t width,
               bool batch_first);

  int64_t steps() const { return steps_; }
  // The values at the ends of such rows that complete no frame.
  int64_t ValuesLeft(const std::vector<int64_t>& lengths) const;
  // The places of a reply's steps. A row's replies come in order.
  Result<std::vector<int64_t>> Next(const std::vector<StreamRequest::Chunk>& chunks,
                                    const StreamReply& reply);

 private:
  int64_t steps_ = 0, width_ = 0, frame_ = 0;
  bool batch_first_ = false;
  std::vector<int64_t> placed_;  // Of each row.
};

// What a file's tensors are to a stream, and where the replies go.
class Recording {
 public:
  virtual ~Recording() = default;

  // Each row's steps.
  virtual const std::vector<int64_t>& lengths() const = 0;
  virtual const OutputPlaces& places() const = 0;
  // Adds the tensors to a request that has its opens, chunks and closes, and calls `send`.
  virtual void Fill(const Window& window, StreamRequest request,
                    const std::function<void(const StreamRequest&)>& send) const = 0;
  // One thread at a time calls it, with a reply that has no errors.
  virtual Status Place(const std::vector<StreamRequest::Chunk>& chunks,
                       const StreamReply& reply) = 0;
  // Once every reply is placed.
  virtual const NamedTensors& outputs() const = 0;
};

// Each row opens with its first chunk and closes with its last. Writes the outputs to their file.
Status Play(const Client& client, const FileCall& call, const Playback& playback,
            Recording& recording);

// A file's `lengths`, or `steps` for each row where it has none.
Result<std::vector<int64_t>> ReadLengths(const std::optional<TensorView>& given, int64_t steps,
                                         int64_t rows);

std::unexpected<Error> ShapesChanged();

// For a file whose tensors go by the model's own names.
Status StreamByNames(const Client& client, const FileCall& call, const Playback& playback,
                     const v1::ModelInfo& model, const NamedTensors& file);

}  // namespace rondo::cli
