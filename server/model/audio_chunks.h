// Turns chunks of audio into a pipeline's steps, and the steps' outputs into those of the chunks.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/model/audio_progress.h"
#include "server/model/call.h"
#include "server/model/remainder.h"

namespace rondo {

// Add comes for each chunk, then ResampleLong where that is needed, then the job of its frames, and
// then Finish. Not thread-safe, but several jobs may call ResampleLong at once.
class AudioChunks {
 public:
  struct Results {
    NamedTensors outputs;
    std::map<std::string, std::vector<int64_t>, std::less<>> rows;  // For each chunk.
  };

  // The chunks have that type, and so will the audio outputs.
  AudioChunks(std::shared_ptr<const Pipeline> pipeline, DType type)
      : pipeline_(std::move(pipeline)), type_(type) {}

  // Goes on from the remainder, and leaves the next one there. Finish completes that one, and until
  // then only a later Add may read it. A chunk that is to `flush` is its sequence's last.
  Status Add(std::string_view samples, bool flush, Remainder& remainder, const CallLimits& limits);
  // In place of a chunk that does not run.
  void Skip();

  // Whether a chunk is slow to resample. Add has left the values of its frames to ResampleLong, and
  // Finish is slow too.
  bool has_long_chunk() const { return has_long_chunk_; }
  // Returns false where it has been abandoned.
  bool ResampleLong(const std::function<bool()>& abandoned);

  // In f32, as [steps, frame].
  TensorView frames() const;
  std::span<const int64_t> steps() const { return steps_; }  // For each chunk.
  int64_t reply_bytes() const { return reply_bytes_; }

  // Takes the job's outputs. A chunk that has failed gets no rows.
  Results Finish(const NamedTensors& outputs, const std::function<bool(size_t chunk)>& failed);

 private:
  struct Chunk {
    AudioProgress before, after;
    Remainder earlier;
    std::shared_ptr<Leftover> later;  // Null after a flush.
    size_t index = 0;
    int64_t first_step = 0;
    std::vector<float> long_input;  // Until it is resampled.
  };

  // `made` begins with the chunk's first step.
  void FinishAudio(const Chunk& chunk, const Pipeline::Output& output, const char* made,
                   std::string& to);

  std::shared_ptr<const Pipeline> pipeline_;
  DType type_;
  std::vector<Chunk> chunks_;  // Without those that were skipped.
  std::vector<int64_t> steps_;
  std::vector<float> frames_, joined_, resampled_;  // The last two are scratch.
  int64_t reply_bytes_ = 0;
  bool has_long_chunk_ = false;
  std::mutex resampling_;
};

inline bool HasLongAudio(const Call& call) { return call.audio && call.audio->has_long_chunk(); }

// That a tensor is `rows` rows of mono samples. `name` is for the error.
Status CheckAudio(const Model& model, std::string_view name, const TensorView& audio, int64_t rows);

// Of `count` sequences that open with those inputs.
Result<std::vector<Remainder>> FirstRemainders(const Model& model, const NamedViews& given,
                                               int64_t count);

// As Call::CheckNamed, for a request that is one chunk. The call's ReadOutputs finishes it.
Result<Call> CheckAudioRequest(const Model& model, NamedViews inputs,
                               std::vector<std::string> wanted, Call::Place place, bool flush,
                               Remainder& remainder, const CallLimits& limits);

}  // namespace rondo
