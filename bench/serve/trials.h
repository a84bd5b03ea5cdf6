// Measures a real server over loopback, at the client.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "bench/serve/child.h"
#include "client/load/load.h"

namespace rondo::bench {

struct ServeSettings {
  std::filesystem::path server;  // The program.
  std::vector<std::string> server_flags;
  std::string precision = "f16";
  int64_t hidden = 256;
  int64_t sequences = 10'000;
  int64_t connections = 16;
  double seconds = 60;
  double trial_seconds = 5;  // Of each of the many loads that a search or a series runs.
  double p99_ms = 5;         // Up to which a load is held.
  int64_t backward_steps = 100'000;
  std::string python = "python3";
  std::filesystem::path scripts,
      silero;  // The folder of the trials in Python, and a model for one.
};

// The model is a two-layer LSTM with a linear head. Each sequence has a step every 10 ms, and a
// snapshot each second. 1% of them are replaced each second, and 5% of the chunks have two steps.
// Each trial starts its own servers, and prints its figures as it gets them.
class Trials {
 public:
  static constexpr int64_t kInputs = 80, kOutputs = 32;

  // `folder` is empty, and is for its files.
  Trials(ServeSettings settings, std::filesystem::path folder);

  Status WriteModel() const;

  Status Steady();
  // The most sequences that are held, with full messages and with one sequence to a call.
  Status Capacity();
  Status LoneStep();
  // The streams' latency while long Backward calls run one after another.
  Status BesideBackward();
  Status Memory();
  // The Python client's CPU time for a chunk of Silero VAD, with a task for each sequence.
  Status Callers();
  // A large Forward from Python.
  Status Bulk();

  const std::string& csv() const { return csv_; }

 private:
  Status RunScript(std::string_view name, const std::vector<std::string>& own);
  Result<std::unique_ptr<Child>> StartServer() const;
  int64_t FullMessage(int64_t sequences) const;
  Result<load::Report> Drive(
      const Child& server, int64_t sequences, int64_t batch, double seconds,
      const std::function<void(const load::Report&)>& each_second = [](auto&) {}) const;
  Result<int64_t> MostHeld(bool full_messages) const;
  Status RecordLatency(std::string_view trial, const load::Report& report);
  void Record(std::string_view trial, int64_t sequences, std::string_view figure, double value);

  ServeSettings settings_;
  std::filesystem::path folder_;
  DType type_;
  std::string csv_ = "trial,sequences,figure,value\n";
};

}  // namespace rondo::bench
