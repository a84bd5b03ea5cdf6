#include "fuzz/harness.h"

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "base/format.h"
#include "proto/translate.h"
#include "server/loader/repository.h"

namespace rondo::fuzz {
namespace {

constexpr LoadLimits kLoadLimits{.file_bytes = 1 << 20, .memory_bytes = 256 << 20};
constexpr CallLimits kLimits{.steps = 300, .batch = 300, .message_bytes = 1 << 20};

struct Parts {
  Parts() {
    absl::InitializeLog();
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
    for (const ModelFiles& files : FindModels("models").value()) {
      Model newest = LoadModel(files, files.versions.begin()->first, kLoadLimits).value();
      runtime.Publish(files.name, {runtime.Place(std::move(newest)).value()});
    }
  }

  Runtime runtime{
      StartDevices({.list = "cpu", .cpu_threads = 1, .memory_limit = 256 << 20}).value()};
  Streams streams{runtime, {kLimits}};
  SequenceQueues sequences{runtime, {.idle_limit = Seconds(1)}};
  Tapes tapes{{}};
  Trainers trainers{{}};
  Quotas quotas{0};
  Metrics metrics;
  ServerContext context{runtime, streams, sequences, tapes,  trainers,
                        quotas,  metrics, nullptr,   kLimits};
};

}  // namespace

ServerContext& Server() {
  static auto* const parts = new Parts();
  return parts->context;
}

void LoadAndRun(std::string_view ending, std::string_view weights, std::string_view config) {
  const Runtime& runtime = Server().runtime;
  const std::string stem = Format("scratch/{}", getpid());
  const ModelFiles files{"fuzzed", {{1, stem + std::string(ending)}}, stem + ".json"};
  std::ofstream(files.versions.at(1)) << weights;
  std::ofstream(files.config) << config;
  const auto placed =
      ReadShares(files)
          .and_then([&](const auto& /*shares*/) { return LoadModel(files, 1, kLoadLimits); })
          .and_then([&](Model model) { return runtime.Place(std::move(model)); });
  if (!placed) ExpectClear(placed.error());
}

void MendTensor(Message& message) {
  auto* tensor = google::protobuf::DynamicCastMessage<v1::Tensor>(&message);
  if (tensor == nullptr) return;
  double bytes = SizeOf(FromProto("", tensor->type()).value_or(DType::kF32));
  for (const int64_t size : tensor->shape()) bytes *= static_cast<double>(size);
  if (bytes >= 0 && bytes < 4096) tensor->mutable_data()->resize(static_cast<size_t>(bytes));
}

void Expect(bool kept, std::string_view promise) {
  if (kept) return;
  std::fputs(Format("broken: {}\n", promise).c_str(), stderr);
  std::abort();
}

void ExpectClear(const Error& error) {
  Expect(error.code != Code::kInternal && !error.message.empty() && !error.message.contains('\n'),
         "an error has a cause, on one line: " + error.message);
}

}  // namespace rondo::fuzz
