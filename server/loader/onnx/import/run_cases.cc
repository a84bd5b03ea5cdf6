// Imports ONNX files and runs each once, for tests/test_onnx_nodes.py.
//
//   run_cases --on interpreter FOLDER...
//
// Each folder has model.onnx and input.safetensors, and gets output.safetensors. A line for each
// gives the folder, "OK" or the code of its error, and the message, with tabs between them.
#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

#include "base/text.h"
#include "files/file.h"
#include "files/safetensors.h"
#include "graph/interpreter.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/import/importer.h"

namespace rondo::onnx {
namespace {

namespace fs = std::filesystem;

struct Case {
  graph::Graph graph;
  std::vector<rondo::Tensor> inputs;
};

Result<Case> ReadCase(const fs::path& folder) {
  RONDO_ASSIGN(const std::string bytes, ReadFile(folder / "model.onnx"));
  RONDO_ASSIGN(Model file, Parse(bytes, {folder, 1 << 30}));
  std::vector<std::string> names;
  for (const Value& input : file.graph().input()) names.push_back(input.name());
  for (const Tensor& constant : file.graph().initializer()) std::erase(names, constant.name());
  RONDO_ASSIGN(const auto importer, Importer::Open(std::move(file)));
  RONDO_ASSIGN(NamedTensors given, ReadSafetensors(folder / "input.safetensors"));
  Case read;
  std::vector<Shape> shapes;
  for (const std::string& name : names) {
    if (!given.contains(name)) return Fail(Code::kNotFound, "there is no input {}", Quoted(name));
    shapes.push_back(read.inputs.emplace_back(std::move(given[name])).shape);
  }
  RONDO_ASSIGN(read.graph, importer->Import(shapes));
  RONDO_TRY(WriteFile(folder / "graph.txt", graph::Print(read.graph)));
  return read;
}

Result<NamedTensors> Interpret(const Case& run) {
  std::vector<graph::Scalars> inputs;
  for (const rondo::Tensor& input : run.inputs) inputs.push_back(graph::ToScalars(input.view()));
  RONDO_ASSIGN(const std::vector<graph::Scalars> values, graph::Interpret(run.graph, inputs));
  NamedTensors outputs;
  for (size_t index = 0; index < values.size(); ++index) {
    const graph::Port& port = run.graph.outputs[index];
    outputs[port.name] = graph::ToTensor(values[index], port.type, port.shape);
  }
  return outputs;
}

Status RunCase(const fs::path& folder) {
  RONDO_ASSIGN(const Case run, ReadCase(folder));
  RONDO_ASSIGN(const NamedTensors outputs, Interpret(run));
  return WriteSafetensors(folder / "output.safetensors", outputs);
}

}  // namespace
}  // namespace rondo::onnx

int main(int count, char** arguments) {
  for (int index = 3; index < count; ++index) {
    const rondo::Status status = rondo::onnx::RunCase(arguments[index]);
    std::puts(rondo::Format("{}\t{}\t{}", arguments[index], status ? "OK" : Name(status.error().code),
                            status ? "" : status.error().message).c_str());
    std::fflush(stdout);
  }
}
