// The commands of `rondo`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "client/load/load.h"
#include "files/csv.h"

namespace rondo::cli {

Status Models(const Client& client, bool json);
// Fails where the newest files of any model are not served.
Status Reload(const Client& client);

struct Question {
  std::string model, device;
  int64_t streams = 1;
  std::vector<std::string> shapes;  // Each as NAME=SIZE,SIZE.
};

Status Explain(const Client& client, const Question& question);

struct OutputFile {
  std::filesystem::path path;
  std::string output;  // Empty for those that suit its format.
};

struct FileCall {
  std::string model;
  std::filesystem::path input;
  std::vector<OutputFile> outputs;
  CsvOptions csv;
  std::optional<int64_t> delay;  // In samples, of a plain model from audio to audio.
  bool batch_first = false, time_first = false;
  std::vector<std::string> gradients;
};

Status Forward(const Client& client, const FileCall& call);
Status Backward(const Client& client, const FileCall& call);

struct Playback {
  std::optional<int64_t> chunk;  // Steps, or samples of audio.
  load::Seconds interval{};
  int64_t streams = 1;
  StreamOptions stream;
};

Status Stream(const Client& client, const FileCall& call, const Playback& playback);

// Fails where any message does, or is never sent.
Status Bench(const Client& client, const load::Load& load);

// Fails only where `needs_server` and the server does not answer.
Status Doctor(const Client& client, bool needs_server);

}  // namespace rondo::cli
