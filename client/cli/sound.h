// A recording that the commands read a block at a time. Each channel is a sequence of its own.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <vector>

#include "client/cli/commands.h"
#include "files/audio.h"

namespace rondo::cli {

struct Sound {
  static Result<Sound> Open(const std::filesystem::path& path);
  static Sound Of(std::vector<float> samples, AudioFormat format);
  // From a pipeline's inputs.
  static Result<Sound> Of(NamedTensors tensors, const v1::ModelInfo& pipeline,
                          const FileCall& call);

  Result<std::vector<float>> ReadAll();

  AudioFormat format;  // Its rate is zero where that is not known.
  std::move_only_function<Result<std::vector<float>>(int64_t count)> read;  // As AudioReader's.
};

// From [outer, inner, values] to [inner, outer, values].
std::vector<float> SwapAxes(const std::vector<float>& from, int64_t outer, int64_t inner);

// For a model that is no pipeline. Where its rate is not known, this prints a note.
Status CheckRate(const FileCall& call, const v1::ModelInfo& model, const AudioFormat& format);

Status StreamSound(const Client& client, const FileCall& call, const Playback& playback,
                   const v1::ModelInfo& model, Sound& sound);
Status ForwardSound(const Client& client, const FileCall& call, const v1::ModelInfo& model,
                    Sound& sound);

}  // namespace rondo::cli
