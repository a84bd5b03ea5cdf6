// Runs one model for bench/models.py. It reads a command from each line of its input, and answers
// "ok SECONDS" or "error MESSAGE":
//
//   run IN OUT   runs a file's streams once, and writes their outputs; the seconds are of loading
//   time CALLS   times that many calls of those streams
//   explain OUT  writes what `rondo explain` would show for them
#include <CLI/CLI.hpp>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "bench/models/side.h"
#include "files/file.h"
#include "files/safetensors.h"
#include "graph/interpreter.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "server/loader/onnx/file.h"

namespace rondo::bench {
namespace {

Result<ModelCase> ReadCase(const std::string& path, const std::string& config_path) {
  ModelCase model{path};
  RONDO_ASSIGN(const std::string bytes, ReadFile(path));
  RONDO_ASSIGN(model.file, onnx::Parse(bytes, {std::filesystem::absolute(path).parent_path(),
                                               int64_t{1} << 40}));
  RONDO_ASSIGN(const std::string json, config_path.empty() ? "{}" : ReadFile(config_path));
  auto config = nlohmann::json::parse(json);
  for (const auto& state : config["state"]) model.states[state["input"]] = state["output"];
  onnx::Graph& graph = *model.file.mutable_graph();
  for (const onnx::Value& input : graph.input()) {
    if (!config["constants"].contains(input.name())) continue;
    const DType type = onnx::TypeOf(input.type().tensor_type().elem_type()).value_or(DType::kF32);
    const double value = config["constants"][input.name()];
    model.constants[input.name()] =
        graph::ToTensor({IsFloat(type) ? graph::Scalar{.real = value}
                                       : graph::Scalar{.integer = static_cast<int64_t>(value)}},
                        type, {});
    onnx::Tensor& tensor = *graph.add_initializer();
    tensor.set_name(input.name());
    tensor.set_data_type(onnx::NumberOf(type));
    tensor.set_raw_data(model.constants[input.name()].bytes);
  }
  google::protobuf::erase_if(*graph.mutable_input(), [&](const onnx::Value& input) {
    return std::ranges::contains(graph.initializer(), input.name(), &onnx::Tensor::name);
  });
  return model;
}

Result<std::unique_ptr<Backend>> OpenBackend(const std::string& device) {
  if (device == "cuda") return cuda::Open({});
  return std::make_unique<cpu::Backend>(cpu::Backend::Options());
}

class Worker {
 public:
  explicit Worker(std::unique_ptr<Side> side) : side_(std::move(side)) {}

  Result<double> Answer(const std::string& line) try {
    std::istringstream words(line);
    std::string command, first, second;
    words >> command >> first >> second;
    if (command == "run") return Run(first, second);
    if (!loaded_) return Invalid("nothing has run yet");
    if (command == "time") return side_->Time(std::stoll(first));
    if (command != "explain") return Invalid("there is no command {}", Quoted(command));
    RONDO_ASSIGN(const std::string text, side_->Explain());
    RONDO_TRY(WriteFile(first, text));
    return 0;
  } catch (const std::exception& error) {
    return Invalid("{}", JsonString(error.what()));
  }

 private:
  Result<double> Run(const std::string& in, const std::string& out) {
    RONDO_ASSIGN(inputs_, ReadSafetensors(in));
    std::chrono::duration<double> loading{};
    if (!loaded_) {
      const auto began = std::chrono::steady_clock::now();
      RONDO_TRY(side_->Load(inputs_));
      loading = std::chrono::steady_clock::now() - began;
      loaded_ = true;
    }
    RONDO_ASSIGN(const NamedTensors outputs, side_->Run(inputs_));
    RONDO_TRY(WriteSafetensors(out, outputs));
    return loading.count();
  }

  std::unique_ptr<Side> side_;
  NamedTensors inputs_;
  bool loaded_ = false;
};

int Main(int argc, char** argv) {
  CLI::App app("Runs one model for bench/models.py", "bench-models");
  std::string path, config, side = "rondo", device = "cpu", precision = "f32";
  app.add_option("model", path, "An ONNX file")->required();
  app.add_option("--config", config, "Its config, for its state and constants");
  app.add_option("--side", side)
      ->check(CLI::IsMember({"rondo", "trainer", "onnxruntime", "interpreter"}));
  app.add_option("--device", device)->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--precision", precision)->check(CLI::IsMember({"f32", "f16", "bf16"}));
  CLI11_PARSE(app, argc, argv);
  const Result<ModelCase> model = ReadCase(path, config);
  Result<Worker> worker = model.and_then([&](const ModelCase& own) -> Result<Worker> {
    if (side == "interpreter") return Worker(MakeInterpreterSide(own));
    if (side == "onnxruntime") return Worker(MakeOnnxRuntimeSide(own));
    RONDO_ASSIGN(std::unique_ptr<Backend> backend, OpenBackend(device));
    const auto make = side == "trainer" ? MakeTrainerSide : MakeRondoSide;
    return Worker(make(own, std::move(backend), ParsePrecision(precision).value_or(DType::kF32)));
  });
  for (std::string line; std::getline(std::cin, line);) {
    const Result<double> seconds = worker.and_then([&](Worker& own) { return own.Answer(line); });
    std::cout << (seconds ? Format("ok {}", *seconds) : "error " + seconds.error().message) << '\n'
              << std::flush;
  }
  return 0;
}

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) { return rondo::bench::Main(argc, argv); }
