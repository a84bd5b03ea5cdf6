#include "engine/cuda/nvrtc.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <list>
#include <mutex>

#include "base/host_memory.h"
#include "base/library.h"
#include "base/text.h"

// NVRTC's own header is in a package that nothing else needs. Its results are zero on success.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int nvrtcCreateProgram(void** program, const char* text, const char* name, int headers,
                       const char* const* contents, const char* const* names);
int nvrtcCompileProgram(void* program, int count, const char* const* options);
int nvrtcGetProgramLogSize(void* program, size_t* size);
int nvrtcGetProgramLog(void* program, char* log);
int nvrtcGetCUBINSize(void* program, size_t* size);
int nvrtcGetCUBIN(void* program, char* code);
int nvrtcDestroyProgram(void** program);
}
// NOLINTEND(readability-identifier-naming)

#define RONDO_NVRTC(function, ...)                                                             \
  Check(RONDO_CALL_IN(Format("libnvrtc.so.{}", CUDART_VERSION / 1000), function, __VA_ARGS__), \
        #function)

namespace rondo::engine::cuda {
namespace {

constexpr size_t kMostKept = 64;
// The memory that NVRTC takes at least, and for each byte of a long text.
constexpr int64_t kCompilerBytes = int64_t{256} << 20, kBytesPerLetter = 320;

Status Check(const Result<int>& status, std::string_view what) {
  if (!status)
    return Fail(Code::kUnimplemented, "graphs need NVRTC on a GPU: {}", status.error().message);
  if (*status != 0) return Fail(Code::kInternal, "{} failed with status {}", what, *status);
  return {};
}

Result<std::string> MachineCode(void* program, int capability) {
  const std::string target = Format("--gpu-architecture=sm_{}", capability);
  const std::array options = {target.c_str(), "--std=c++17", "--minimal", "--disable-warnings"};
  const Status compiled = RONDO_NVRTC(nvrtcCompileProgram, program, options.size(), options.data());
  size_t size = 0;
  RONDO_TRY(compiled ? RONDO_NVRTC(nvrtcGetCUBINSize, program, &size)
                     : RONDO_NVRTC(nvrtcGetProgramLogSize, program, &size));
  std::string bytes(size, '\0');
  RONDO_TRY(compiled ? RONDO_NVRTC(nvrtcGetCUBIN, program, bytes.data())
                     : RONDO_NVRTC(nvrtcGetProgramLog, program, bytes.data()));
  if (compiled) return bytes;
  return Fail(Code::kInternal, "a generated kernel does not compile: {}",
              JsonString(bytes.substr(0, 500)));
}

Result<std::string> Compile(const std::string& text, int capability) {
  RONDO_ASSIGN(const Reservation room,
               Reservation::Take(std::max(kCompilerBytes, kBytesPerLetter * std::ssize(text))));
  void* program = nullptr;
  RONDO_TRY(
      RONDO_NVRTC(nvrtcCreateProgram, &program, text.c_str(), "graph.cu", 0, nullptr, nullptr));
  Result<std::string> code = MachineCode(program, capability);
  RONDO_TRY(RONDO_NVRTC(nvrtcDestroyProgram, &program));
  return code;
}

}  // namespace

Result<std::shared_ptr<const std::string>> CompileSource(const std::string& text, int capability) {
  struct Entry {
    std::string text;
    int capability = 0;
    std::shared_ptr<const std::string> code;
  };
  static std::mutex mutex;
  static auto& kept = *new std::list<Entry>;  // The latest first.
  std::unique_lock lock(mutex);
  const auto found = std::ranges::find_if(
      kept, [&](const Entry& at) { return at.capability == capability && at.text == text; });
  if (found != kept.end()) {
    kept.splice(kept.begin(), kept, found);
    return found->code;
  }
  lock.unlock();
  const Result<std::string> code = Meter::Suspended([&] { return Compile(text, capability); });
  RONDO_TRY(code);
  lock.lock();
  kept.emplace_front(text, capability, std::make_shared<const std::string>(*code));
  if (kept.size() > kMostKept) kept.pop_back();
  return kept.front().code;
}

}  // namespace rondo::engine::cuda
