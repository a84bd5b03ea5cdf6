// Imports ONNX files and runs each once, for the tests of the operators.
//
//   run_cases --on interpreter|cpu|cuda FOLDER...
//
// Each folder has model.onnx and input.safetensors, and gets graph.txt and output.safetensors. A
// line for each gives the folder, "OK" or the code of its error, and the message, between tabs.
#include <cstdio>
#include <deque>
#include <filesystem>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "base/text.h"
#include "engine/executable.h"
#include "files/file.h"
#include "files/safetensors.h"
#include "graph/interpreter.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/import/importer.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

struct Case {
  graph::Graph graph;
  std::vector<Tensor> inputs;
  std::shared_ptr<const engine::Compiled> compiled;
};

// Without a back end, it is for the interpreter.
Result<Case> Prepare(const fs::path& folder, const Backend* backend) {
  RONDO_ASSIGN(const std::string bytes, ReadFile(folder / "model.onnx"));
  RONDO_ASSIGN(onnx::Model file, onnx::Parse(bytes, {folder, 1 << 30}));
  std::vector<std::string> names;
  for (const onnx::Value& input : file.graph().input()) names.push_back(input.name());
  for (const onnx::Tensor& constant : file.graph().initializer())
    std::erase(names, constant.name());
  RONDO_ASSIGN(const auto importer, onnx::Importer::Open(std::move(file)));
  RONDO_ASSIGN(NamedTensors given, ReadSafetensors(folder / "input.safetensors"));
  Case run;
  std::vector<Shape> shapes;
  for (const std::string& name : names) {
    if (!given.contains(name)) return Fail(Code::kNotFound, "there is no input {}", Quoted(name));
    shapes.push_back(run.inputs.emplace_back(std::move(given[name])).shape);
  }
  RONDO_ASSIGN(run.graph, importer->Import(shapes));
  for (size_t index = 0; index < names.size(); ++index) {
    if (run.inputs[index].type == run.graph.inputs[index].type) continue;
    return Invalid("input {} has another type than the file says", Quoted(names[index]));
  }
  RONDO_TRY(WriteFile(folder / "graph.txt", graph::Print(run.graph)));
  if (backend != nullptr) {
    RONDO_ASSIGN(run.compiled, engine::Compile(run.graph, *backend, {}));
  }
  return run;
}

Result<std::vector<Tensor>> Interpret(const Case& run) {
  std::vector<graph::Scalars> inputs;
  inputs.reserve(run.inputs.size());
  for (const Tensor& input : run.inputs) inputs.push_back(graph::ToScalars(input.view()));
  RONDO_ASSIGN(const std::vector<graph::Scalars> values, graph::Interpret(run.graph, inputs));
  std::vector<Tensor> outputs;
  outputs.reserve(values.size());
  for (const graph::Port& port : run.graph.outputs) {
    outputs.push_back(graph::ToTensor(values[outputs.size()], port.type, port.shape));
  }
  return outputs;
}

Result<std::vector<Tensor>> Execute(const Case& run, Backend& backend) {
  std::vector<Tensor> outputs;
  outputs.reserve(run.graph.outputs.size());
  for (const graph::Port& port : run.graph.outputs)
    outputs.push_back(Tensor::Zeros(port.type, port.shape));
  std::vector<engine::Steps<const char>> sources;
  std::vector<engine::Steps<char>> targets;
  sources.reserve(run.inputs.size());
  targets.reserve(outputs.size());
  for (const Tensor& input : run.inputs)
    sources.push_back({input.bytes.data(), input.type, std::ssize(input.bytes)});
  for (Tensor& output : outputs)
    targets.push_back({output.bytes.data(), output.type, std::ssize(output.bytes)});
  engine::StateTable states(backend, {});
  const auto executable = engine::MakeExecutable(backend, run.compiled);
  RunToEnd(executable->Load());
  RONDO_TRY(backend.Finish());
  engine::Row row{1, sources, targets};
  RunToEnd(executable->Run({&row, 1}, states));
  RONDO_TRY(backend.Finish());
  RONDO_TRY(row.status);
  return outputs;
}

Status Complete(const fs::path& folder, Result<Case> prepared, Backend* backend) {
  RONDO_ASSIGN(const Case run, std::move(prepared));
  RONDO_ASSIGN(std::vector<Tensor> outputs,
               backend != nullptr ? Execute(run, *backend) : Interpret(run));
  NamedTensors named;
  for (size_t index = 0; index < outputs.size(); ++index) {
    named[run.graph.outputs[index].name] = std::move(outputs[index]);
  }
  return WriteFile(folder / "output.safetensors", SerializeSafetensors(named));
}

// Other threads prepare the cases ahead, because a GPU's kernels are slow to compile.
void RunAll(std::span<char* const> folders, Backend* backend) {
  std::deque<std::future<Result<Case>>> ahead;
  size_t begun = 0;
  for (const char* folder : folders) {
    while (begun < folders.size() && ahead.size() <= std::thread::hardware_concurrency()) {
      ahead.push_back(std::async(std::launch::async, Prepare, folders[begun++], backend));
    }
    const Status status = Complete(folder, ahead.front().get(), backend);
    ahead.pop_front();
    const std::string outcome =
        status ? "OK\t" : Format("{}\t{}", Name(status.error().code), status.error().message);
    std::printf("%s\t%s\n", folder, outcome.c_str());
    std::fflush(stdout);
  }
}

Result<std::unique_ptr<Backend>> OpenBackend(std::span<char* const> arguments) {
  const bool named = arguments.size() >= 3 && std::string_view(arguments[1]) == "--on";
  const std::string_view name = named ? arguments[2] : "";
  if (name == "interpreter") return nullptr;
  if (name == "cpu") return std::make_unique<cpu::Backend>(cpu::Backend::Options{.threads = 1});
  if (name == "cuda") return cuda::Open({});
  return Invalid("usage: run_cases --on interpreter|cpu|cuda FOLDER...");
}

}  // namespace
}  // namespace rondo

int main(int count, char** values) {
  const std::span<char* const> arguments(values, count);
  const auto backend = rondo::OpenBackend(arguments);
  if (!backend) {
    std::fprintf(stderr, "%s\n", backend.error().message.c_str());
    return 2;
  }
  rondo::RunAll(arguments.subspan(3), backend->get());
}
