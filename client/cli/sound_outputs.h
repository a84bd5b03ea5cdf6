// The files that a recording's outputs go to, a block at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "client/cli/commands.h"
#include "files/audio.h"

namespace rondo::cli {

class SoundOutputs {
 public:
  // An audio file takes the audio, and any other file the outputs that no audio file takes, unless
  // the call names an output for it.
  static Result<SoundOutputs> Create(const FileCall& call, std::vector<v1::PipelineOutput> outputs,
                                     const AudioFormat& format);

  // The next rows of an output, as [channels x rows] or [channels x rows, values].
  Status Append(std::string_view name, const TensorView& rows);
  // Says on standard error what it wrote, and `how` that came about.
  Status Commit(std::string_view how);

 private:
  struct Output {
    Shape shape(int64_t channels) const;

    v1::PipelineOutput info;
    int64_t rows = 0, width = 1;
    bool kept = false;
    std::vector<float> values;  // For a file of tensors, which is written at the end.
  };
  struct Target {
    OutputFile name;
    std::vector<size_t> outputs;
    std::unique_ptr<AudioWriter> audio;
    bool has_header = false;
  };

  SoundOutputs() = default;

  Result<std::vector<size_t>> Choose(const OutputFile& file) const;
  std::string HeaderOf(const Output& output, char delimiter) const;
  std::string LinesOf(const Output& output, const std::vector<float>& values, char delimiter) const;
  Status Finish(Target& target, NewFile& file) const;

  AudioFormat format_;
  std::vector<Output> outputs_;
  std::vector<NewFile> files_;  // The targets' writers refer to these.
  std::vector<Target> targets_;
};

}  // namespace rondo::cli
