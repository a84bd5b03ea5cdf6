// rondo-onnxruntime MEMORY_BYTES THREADS: runs one ONNX file for the server that started it, whose
// socket is its standard input.
#include <malloc.h>
#include <onnxruntime/core/session/onnxruntime_cxx_api.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <ranges>
#include <thread>
#include <utility>

#include "base/text.h"
#include "server/model/fallback/channel.h"

namespace rondo::fallback {
namespace {

constexpr int64_t kThreadBytes = int64_t{16} << 20;  // For its stack.

constexpr std::array<std::pair<ONNXTensorElementDataType, DType>, 10> kTypes = {
    {{ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, DType::kF32},
     {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, DType::kF16},
     {ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, DType::kBF16},
     {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, DType::kF64},
     {ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, DType::kBool},
     {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, DType::kU8},
     {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, DType::kI8},
     {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, DType::kI16},
     {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, DType::kI32},
     {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, DType::kI64}}};
using TypePair = decltype(kTypes)::value_type;

// What `work` gives, or else what it throws, after those words.
Message Catching(std::string_view words, const auto& work) try {
  return work();
} catch (const std::exception& error) {
  constexpr size_t kHalf = 300;
  std::string text = error.what();
  if (text.contains("bad_alloc") || text.contains("Failed to allocate")) return OutOfMemory();
  if (text.size() > 2 * kHalf) text.replace(kHalf, text.size() - 2 * kHalf, " ... ");
  return Invalid("ONNX Runtime {}: {}", words, JsonString(text));
}

std::vector<const char*> Pointers(const std::vector<std::string>& names) {
  return names | std::views::transform(&std::string::c_str) | std::ranges::to<std::vector>();
}

class Session {
 public:
  // Gives the shapes of the outputs.
  Message Open(const std::string& file, int threads) {
    environment_.DisableTelemetryEvents();
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(threads).SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);
    options.AddConfigEntry("session.intra_op.allow_spinning", "0");
    options.DisableMemPattern().DisableCpuMemArena();  // So that memory is returned.
    session_ = Ort::Session(environment_, file.data(), file.size(), options);
    inputs_ = session_.GetInputNames();
    outputs_ = session_.GetOutputNames();
    std::vector<Tensor> shapes;
    for (size_t index = 0; index < outputs_.size(); ++index) {
      const Ort::TypeInfo info = session_.GetOutputTypeInfo(index);
      Shape shape;
      if (info.GetONNXType() == ONNX_TYPE_TENSOR)
        shape = info.GetTensorTypeAndShapeInfo().GetShape();
      shapes.push_back(Tensor::FromIntegers({std::ssize(shape)}, shape));
    }
    return shapes;
  }

  Message Run(std::span<const Tensor> inputs) {
    if (inputs.size() != inputs_.size())
      return Invalid("ONNX Runtime needs {} inputs, not {}", inputs_.size(), inputs.size());
    std::vector<Ort::Value> values;
    for (const Tensor& input : inputs) {
      Ort::Value& value = values.emplace_back(Ort::Value::CreateTensor(
          allocator_, input.shape.data(), input.shape.size(),
          std::ranges::find(kTypes, input.type, &TypePair::second)->first));
      std::ranges::copy(input.bytes, static_cast<char*>(value.GetTensorMutableRawData()));
    }
    std::vector<Tensor> outputs;
    for (const Ort::Value& value :
         session_.Run(Ort::RunOptions(nullptr), Pointers(inputs_).data(), values.data(),
                      values.size(), Pointers(outputs_).data(), outputs_.size())) {
      RONDO_ASSIGN(Tensor output, Read(outputs_[outputs.size()], value));
      outputs.push_back(std::move(output));
    }
    return outputs;
  }

 private:
  static Result<Tensor> Read(const std::string& name, const Ort::Value& value) {
    const auto* type =
        value.IsTensor()
            ? std::ranges::find(kTypes, value.GetTensorTypeAndShapeInfo().GetElementType(),
                                &TypePair::first)
            : kTypes.end();
    if (type == kTypes.end())
      return Invalid("the graph gives {} in a type that no reply holds", Quoted(name));
    Tensor tensor{type->second, value.GetTensorTypeAndShapeInfo().GetShape()};
    tensor.bytes.assign(static_cast<const char*>(value.GetTensorRawData()),
                        Elements(tensor.shape) * SizeOf(tensor.type));
    return tensor;
  }

  Ort::Env environment_{ORT_LOGGING_LEVEL_FATAL, "rondo"};  // Errors arrive as exceptions.
  Ort::AllocatorWithDefaultOptions allocator_;
  Ort::Session session_{nullptr};
  std::vector<std::string> inputs_, outputs_;
};

// On top of what is mapped already, until the server sets another limit. Where the host runs out
// first, this process is the one to go.
void LimitMemory(int64_t bytes) {
  mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe): there is one thread yet.
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_cur, pages * sysconf(_SC_PAGESIZE) + bytes);
  setrlimit(RLIMIT_AS, &limit);
  std::ofstream("/proc/self/oom_score_adj") << 1000;
}

// Even in the middle of a call.
void EndWithServer() {
  std::thread([] {
    for (pollfd watched{STDIN_FILENO, POLLRDHUP}; poll(&watched, 1, -1) <= 0;) {
    }
    std::_Exit(0);
  }).detach();
}

Status Serve(int threads) {
  constexpr int64_t kAnyBytes = std::numeric_limits<int64_t>::max();
  const Channel channel(STDIN_FILENO, [] { return false; });
  Session session;
  RONDO_ASSIGN(Message received, channel.Receive(kAnyBytes));
  RONDO_TRY(channel.Send(Catching("refuses the graph", [&] {
    return session.Open(std::exchange(received, {}).value().at(0).bytes, threads);
  })));
  while (true) {
    pollfd watched{STDIN_FILENO, POLLIN};
    poll(&watched, 1, -1);
    RONDO_ASSIGN(received, channel.Receive(kAnyBytes));
    RONDO_TRY(channel.Send(Message()));
    RONDO_TRY(channel.Send(Catching("fails on these inputs", [&] {
      return session.Run(std::exchange(received, {}).value());
    })));
  }
}

}  // namespace
}  // namespace rondo::fallback

int main(int argc, char** argv) {
  using namespace rondo::fallback;  // NOLINT(google-build-using-namespace)
  if (argc != 3) {
    std::fputs("rondo-server starts this program, for the files that need ONNX Runtime\n", stderr);
    return 2;
  }
  const auto threads = static_cast<int>(std::strtol(argv[2], nullptr, 10));
  LimitMemory(std::strtoll(argv[1], nullptr, 10) + threads * kThreadBytes);
  EndWithServer();
  try {
    std::_Exit(Serve(threads) ? 0 : 1);
  } catch (const std::bad_alloc&) {
    std::_Exit(kOutOfMemoryStatus);
  }
}
