// What the client knows of every pipeline.
#pragma once

#include <ranges>

#include "base/text.h"
#include "client/cpp/stream.h"

namespace rondo {

inline constexpr const char* kAudioInput = "audio";
inline constexpr const char* kSampleRateInput = "sample_rate";

inline bool IsOfPipeline(const v1::Snapshot& snapshot) { return snapshot.format() == 3; }

// A chunk with no samples. Beside a close, it asks for the tail.
inline NamedViews NoAudio(DType type) { return {{kAudioInput, {type, {0}, {}}}}; }

// For a caller who has fed an x, and so has room for one output.
inline Result<Tensor> OnlyOutput(Tensor y, const NamedTensors& outputs) {
  if (outputs.empty()) return y;
  return Fail(Code::kFailedPrecondition,
              "the chunk has run, but the pipeline's outputs {} fit no single tensor; feed it by "
              "name, as \"audio\"",
              Abridged(outputs | std::views::keys | std::views::transform(Quoted)));
}

}  // namespace rondo
