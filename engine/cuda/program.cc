// Loads a graph's code onto a GPU, and launches it.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "engine/cuda/code.h"
#include "engine/cuda/compile.h"
#include "engine/cuda/nvrtc.h"
#include "engine/cuda/product_choice.h"
#include "engine/cuda/writer.h"
#include "kernels/cuda/configuration.h"
#include "kernels/cuda/graph.h"
#include "kernels/turn.h"

namespace rondo::engine::cuda {
namespace {

using rondo::cuda::Context;
using std::ranges::elements_of;

constexpr double kMostReplayedLaunches = 4096;
// A GPU runs behind its thread, which waits for it this often to see whether the turn is over.
constexpr int64_t kLaunchesInFlight = 256;
// A repeated launch may itself be a long loop. So these begin one at a time, and go more at a time
// only while the wait for them is shorter than this.
constexpr std::chrono::milliseconds kShortWait(1);

struct CompiledCode final : ProgramCode {
  Needs needs() const override {
    return {4 * std::ssize(code.constants.words()), 4 * code.scratch_words};
  }
  std::unique_ptr<Program> Load(Backend& backend) const override;

  GpuCode code;
  std::shared_ptr<const std::string> machine_code;  // Null where no kernel is generated.
};

class GpuProgram final : public Program {
 public:
  GpuProgram(Context& context, const CompiledCode& compiled)
      : context_(context),
        code_(compiled.code),
        constants_(
            context.Upload(code_.constants.words(), {1, std::ssize(code_.constants.words())})),
        products_(code_.precision, context.uses_hopper(),
                  context.properties().multiProcessorCount) {
    if (context.ok()) context.Record(LoadKernels(compiled));
  }

  Resumable Run(const Launch& launch) override {
    const Buffer scratch = context_.Allocate(DType::kF32, {launch.rows, code_.scratch_words});
    if (!context_.ok()) co_return;
    launch_ = &launch;
    header_ = {scratch.row(),
               constants_.row(),
               launch.faults,
               {},
               static_cast<int32_t>(launch.rows),
               static_cast<int32_t>(launch.steps)};
    follows_ = false;
    in_flight_ = 0;
    repeated_in_flight_ = 1;
    if (launch.reports != nullptr) co_return Report(*launch.reports);
    if (!launch.recurs || code_.launch_count <= 1 || code_.launch_count > kMostReplayedLaunches) {
      co_yield elements_of(Issue(code_.launches, 0, Turn::IsLimited()));
      co_return;
    }
    rondo::cuda::GraphCache::Key key{{scratch.data, launch.faults},
                                     {static_cast<int>(launch.rows)}};
    for (const PortMemory& port : launch.ports) {
      key.addresses.insert(key.addresses.end(), {port.data, port.rows});
      key.numbers.push_back(static_cast<int>(port.stride));
    }
    graphs_.Run(context_, std::move(key),
                [&] { RunToEnd(Issue(code_.launches, 0, /*pauses=*/false)); });
  }

 private:
  // Setting a kernel's attribute also loads it, so that no request waits for that.
  Status LoadKernels(const CompiledCode& compiled) {
    for (const ProductKernel& kernel : products_.all()) {
      RONDO_TRY(RONDO_CUDA(cudaFuncSetAttribute, kernel.function,
                           cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes));
    }
    if (!compiled.machine_code) return {};
    RONDO_TRY(RONDO_CUDA(cudaLibraryLoadData, std::out_ptr(library_), compiled.machine_code->data(),
                         nullptr, nullptr, 0, nullptr, nullptr, 0));
    functions_.resize(code_.functions);
    for (size_t index = 0; index < functions_.size(); ++index) {
      RONDO_TRY(RONDO_CUDA(cudaLibraryGetKernel, &functions_[index], library_.get(),
                           GpuCode::FunctionName(index).c_str()));
      RONDO_TRY(RONDO_CUDA(cudaFuncSetAttribute, static_cast<const void*>(functions_[index]),
                           cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes));
    }
    return {};
  }

  void Report(std::vector<KernelReport>& reports) {
    for (const KernelLaunch& launch : code_.launches) {
      const Result<double> time =
          context_.Time([&] { RunToEnd(Issue({&launch, 1}, 0, /*pauses=*/false)); });
      if (!context_.Record(time.transform([](double) {}))) return;
      reports.emplace_back(launch.report).seconds = *time / 1e6;
    }
  }

  Resumable PauseIfTurnIsOver() {
    const auto began = std::chrono::steady_clock::now();
    context_.Wait();
    const bool quick = std::chrono::steady_clock::now() - began < kShortWait;
    const int64_t next =
        std::clamp<int64_t>(quick ? in_flight_ * 2 : in_flight_ / 2, 1, kLaunchesInFlight);
    const Launch* launch = launch_;
    const KernelHeader header = header_;
    if (Turn::IsOver()) co_yield {};
    launch_ = launch;
    header_ = header;
    follows_ = false;
    in_flight_ = 0;
    repeated_in_flight_ = next;
  }

  Resumable Issue(std::span<const KernelLaunch> launches, size_t depth, bool pauses) {
    for (const KernelLaunch& launch : launches) {
      const int64_t most = depth == 0 ? kLaunchesInFlight : repeated_in_flight_;
      if (pauses && in_flight_ >= most) co_yield elements_of(PauseIfTurnIsOver());
      ++in_flight_;
      if (const auto* generated = std::get_if<GeneratedLaunch>(&launch.work)) Issue(*generated);
      if (const auto* product = std::get_if<ProductLaunch>(&launch.work)) Issue(*product);
      const auto* loop = std::get_if<RepeatedLaunches>(&launch.work);
      const int32_t count = loop == nullptr ? 0 : loop->count.value_or(header_.steps);
      for (int32_t pass = 0; pass < count && context_.ok(); ++pass) {
        header_.passes[depth] = pass;
        co_yield elements_of(Issue(loop->body, depth + 1, pauses));
      }
    }
  }

  // Each array of the parameter has one element more than it needs, and so none is empty.
  void Issue(const GeneratedLaunch& kernel) {
    alignas(KernelHeader) std::array<char, 4096> parameter{};
    char* next = parameter.data();
    const auto append = [&](const auto& value) {
      std::memcpy(next, &value, sizeof(value));
      next += sizeof(value);
    };
    append(header_);
    for (const int32_t port : kernel.ports) append(launch_->ports[port]);
    append(PortMemory());
    std::ranges::for_each(kernel.numbers, append);
    Issue(functions_[kernel.function], dim3(launch_->rows * kernel.blocks_per_row), kernel.threads,
          kernel.shared_bytes, parameter.data());
  }

  Rows RowsAt(const Address& address) const {
    Rows rows{header_.scratch, code_.scratch_words};
    if (address.kind == Storage::Kind::kConstant) rows = {constants_.row()};
    if (address.kind == Storage::Kind::kPort) {
      const PortMemory& port = launch_->ports[address.port];
      rows = {static_cast<float*>(port.data), port.stride, port.rows};
    }
    rows.data += address.offset;
    for (size_t depth = 0; depth < address.per_pass.size(); ++depth)
      rows.data += address.per_pass[depth] * header_.passes[depth];
    return rows;
  }

  void Issue(const ProductLaunch& product) {
    ProductArguments arguments{{},
                               constants_.row() + product.weights,
                               constants_.row() + product.bias,
                               RowsAt(product.out),
                               static_cast<int32_t>(launch_->rows),
                               product.groups,
                               product.places,
                               product.outputs,
                               product.weight_stride,
                               product.activation,
                               product.parameter};
    const auto table = [&](const std::optional<int64_t>& word) {
      return word ? constants_.row<int32_t>() + *word : nullptr;
    };
    for (ProductOperand* to = arguments.operands;
         const ProductLaunch::Operand& operand : product.operands) {
      const Rows rows = RowsAt(operand.address);
      const bool aligned = reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 && rows.stride % 4 == 0;
      *to++ = {
          rows,          table(operand.groups),      table(operand.places), table(operand.terms),
          operand.depth, operand.in_fours && aligned};
    }
    const ProductChoice best = products_.Best(arguments, product.split_weights.has_value());
    if (best.takes_split_weights)
      arguments.weights = constants_.row() + product.split_weights.value_or(0);
    Issue(best.kernel.function, best.grid, ProductKernel::kThreads, best.kernel.shared_bytes,
          &arguments);
  }

  void Issue(const void* function, dim3 grid, int64_t threads, int64_t shared_bytes,
             void* parameter) {
    const rondo::cuda::Configuration launch(
        {.grid = grid,
         .threads = static_cast<int>(threads),
         .shared_bytes = shared_bytes,
         .early = std::exchange(follows_, true) && context_.properties().major >= 9},
        context_.stream());
    if (context_.ok()) context_.Record(launch.Launch(function, parameter));
  }

  Context& context_;
  const GpuCode& code_;
  Buffer constants_;
  ProductKernels products_;
  rondo::cuda::Owned<cudaLibrary_t, cudaLibraryUnload> library_;
  std::vector<cudaKernel_t> functions_;
  rondo::cuda::GraphCache graphs_;

  // Of the run that is being issued.
  const Launch* launch_ = nullptr;
  KernelHeader header_;
  bool follows_ = false;  // Whether one of its kernels has been.
  int64_t in_flight_ = 0;
  int64_t repeated_in_flight_ = 1;  // The most, within a repeated loop.
};

std::unique_ptr<Program> CompiledCode::Load(Backend& backend) const {
  return std::make_unique<GpuProgram>(static_cast<Context&>(backend), *this);
}

}  // namespace

Result<std::unique_ptr<const ProgramCode>> Compile(const graph::Graph& graph,
                                                   const Backend& backend,
                                                   const CompileOptions& options,
                                                   std::vector<Error>& faults) {
  const auto* context = dynamic_cast<const Context*>(&backend);
  if (context == nullptr || context->properties().major < 8) {
    return Fail(Code::kUnimplemented, "graphs need the CPU, or a GPU from sm_80 on");
  }
  auto compiled = std::make_unique<CompiledCode>();
  RONDO_ASSIGN(compiled->code, MakeGpuCode(graph, options, context->uses_hopper(), faults));
  if (const std::string source = std::exchange(compiled->code.source, {}); !source.empty()) {
    const cudaDeviceProp& gpu = context->properties();
    RONDO_ASSIGN(compiled->machine_code, CompileSource(source, 10 * gpu.major + gpu.minor));
  }
  return compiled;
}

}  // namespace rondo::engine::cuda
