// Measures a real server over loopback, at the client.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/serve/child.h"
#include "bench/serve/loads.h"
#include "client/load/load.h"

namespace rondo::bench {

struct ServeSettings {
  // A step every 10 ms, and a snapshot each second.
  Workload Small() const;
  // As in a speech recogniser.
  Workload Large() const;

  std::filesystem::path server;  // The program.
  std::vector<std::string> server_flags;
  std::string precision = "f16";
  int64_t hidden = 256;
  std::vector<LoadKind> loads;  // Of `steady` and `capacity`. Empty for their usual ones.
  int64_t sequences = 10'000;
  int64_t connections = 16;
  double seconds = 60;
  double trial_seconds = 5;  // Of each of the many loads that a search or a series runs.
  double warm_up_seconds = 1.5;
  double growth = 2;             // From one load of a search to the next.
  std::optional<double> p99_ms;  // Up to which a load is held.
  int64_t backward_steps = 100'000;
  std::string python = "python3";
  std::filesystem::path scripts,
      silero;                            // The folder of the trials in Python, and a model for one.
  std::filesystem::path corpus, speech;  // A folder of models and a recording, for `voice`.
};

// In every load, 1% of the sequences are replaced each second, and 5% of the chunks have two steps.
// Each trial starts its own servers, and prints its figures as it gets them.
class Trials {
 public:
  // `folder` is empty, and is for its files.
  Trials(ServeSettings settings, std::filesystem::path folder);

  Result<bool> ServerHasGpu() const;

  Status Steady();
  // The most sequences that are held, under each kind of load.
  Status Capacity();
  // The same for the large model.
  Status Large();
  Status LoneStep();
  // The streams' latency while long Backward calls run one after another.
  Status BesideBackward();
  Status Memory();
  // The Python client's CPU time for a chunk of Silero VAD, with a task for each sequence.
  Status Callers();
  // A large Forward from Python.
  Status Bulk();
  // The most sequences of a pipeline of real models, beside ONNX Runtime's. No chunk is longer.
  Status Voice();

  const std::string& csv() const { return csv_; }

 private:
  struct Measured {
    int64_t sequences = 0, batch = 0;
    load::Report report;
    double server_cores = 0, load_cores = 0;
    load::Seconds backlog_growth{};  // Of the mean latency, from its middle third to its last.
    Child::Memory halfway, end;
  };

  static Status CheckShared(int64_t shared, int64_t streams);
  static bool IsOnGpu(const v1::ModelInfo& model);

  // One that `serves` starts a server of its own.
  Status RunScript(std::string_view name, const std::vector<std::string>& own, bool serves = true);
  Workload WorkloadOf(const LoadKind& kind) const;
  Result<std::unique_ptr<Child>> StartServer(const LoadKind& kind) const;
  Result<std::unique_ptr<Child>> StartServer(const std::filesystem::path& models,
                                             Route route) const;
  int64_t BatchOf(const LoadKind& kind, int64_t sequences) const;
  load::Load LoadOf(const LoadKind& kind, int64_t sequences, double seconds) const;
  Result<Measured> Drive(const Child& server, const LoadKind& kind, const load::Load& load) const;
  // Each load has a p99 limit. The search begins at `sequences`.
  Result<Measured> FindMostHeld(const Child& server, const LoadKind& kind, int64_t sequences,
                                const std::function<load::Load(int64_t)>& load_of) const;
  Status Search(const LoadKind& kind, int64_t sequences);
  Status RecordLatency(std::string_view trial, const Measured& measured);
  void RecordMemory(std::string_view trial, const Measured& measured);
  void Record(std::string_view trial, int64_t sequences, std::string_view figure, double value);

  ServeSettings settings_;
  std::filesystem::path folder_;
  DType type_;
  std::string csv_ = "trial,sequences,figure,value\n";
};

}  // namespace rondo::bench
