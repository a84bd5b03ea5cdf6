#include "engine/cuda/code.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "engine/cuda/hopper_product.h"
#include "engine/cuda/prelude.h"
#include "engine/cuda/writer.h"

namespace rondo::engine::cuda {
namespace {

using graph::Layout;

// NVRTC takes about a minute over this much.
constexpr size_t kMostSourceBytes = 1536 << 10;

bool AllMultiplesOfFour(std::span<const Layout::Mode> modes) {
  return std::ranges::all_of(modes, [](const Layout::Mode& mode) { return mode.stride % 4 == 0; });
}

bool InFours(const std::vector<Layout>& axes) {
  const std::span<const Layout::Mode> terms = axes[2].modes();
  return !terms.empty() && terms.back().stride == 1 &&
         (terms.size() == 1 || terms.back().size % 4 == 0) &&
         AllMultiplesOfFour(terms.first(terms.size() - 1)) && AllMultiplesOfFour(axes[0].modes()) &&
         AllMultiplesOfFour(axes[1].modes());
}

std::vector<float> SplitWeights(const ProductStep& step) {
  const graph::Product& product = step.product;
  int64_t halves = 0;
  for (const Access& operand : step.operands) halves += SplitLayout::Halves(operand.axes[2].size());
  const int64_t slices = DivideUp(halves, 2),
                words =
                    int64_t{SplitLayout::Padded(product.outputs)} * SplitLayout::kWordsPerOutput;
  std::vector<float> split(product.groups * slices * words + kHopperSpareWords);
  const float* from = product.weights->data();
  for (int64_t row = 0; row < product.groups * product.outputs; ++row) {
    int64_t term = 0;
    for (const Access& operand : step.operands) {
      for (const int64_t end = term + operand.axes[2].size(); term < end; ++term) {
        float* to = &split[(row / product.outputs * slices + term / SplitLayout::kSlice) * words +
                           SplitLayout::WordOf(row % product.outputs, term % SplitLayout::kSlice)];
        std::tie(to[0], to[SplitLayout::kRestWords]) = SplitWeight(*from++);
      }
      term = int64_t{SplitLayout::Halves(term)} * SplitLayout::kHalf;
    }
  }
  return split;
}

class Maker {
 public:
  Maker(const Plan& plan, const CompileOptions& options, bool hopper)
      : plan_(plan), options_(options), hopper_(hopper), partition_(MakePartition(plan)) {}

  Result<GpuCode> Make() && {
    code_.launches = Make(partition_.kernels, 0, 1);
    if (most_ports_ > kMostPorts) {
      return Fail(Code::kUnimplemented,
                  "a kernel would have {} inputs and outputs; the limit is {}", most_ports_,
                  kMostPorts);
    }
    if (code_.source.size() > kMostSourceBytes) {
      return Fail(Code::kUnimplemented, "it has too many small nodes to be compiled for a GPU");
    }
    if (!code_.source.empty()) code_.source.insert(0, kPrelude);
    code_.functions = functions_.size();
    code_.scratch_words = partition_.global.words;
    code_.precision = options_.precision;
    return std::move(code_);
  }

 private:
  std::vector<KernelLaunch> Make(const std::vector<Kernel>& kernels, size_t depth, double passes) {
    std::vector<KernelLaunch> launches(kernels.size());
    for (size_t index = 0; index < kernels.size(); ++index) {
      KernelLaunch& launch = launches[index];
      if (const auto* loop = std::get_if<Repeated>(&kernels[index].work)) {
        const auto& own = std::get<LoopStep>(loop->step->work);
        const auto count = static_cast<int32_t>(own.count);
        launch.work = RepeatedLaunches{own.over_steps ? std::nullopt : std::optional(count),
                                       Make(loop->body, depth + 1, passes * count)};
        launch.report = ReportOf({loop->step, 1});
        continue;
      }
      code_.launch_count += passes;
      if (const auto* generated = std::get_if<Generated>(&kernels[index].work)) {
        launch.work = Make(*generated, depth);
        launch.report = ReportOf(generated->steps);
      } else {
        const Step& step = *std::get<Multiplied>(kernels[index].work).step;
        launch.work = Make(std::get<ProductStep>(step.work));
        launch.report = ReportOf({&step, 1});
      }
    }
    return launches;
  }

  KernelReport ReportOf(std::span<const Step> steps) const {
    KernelReport report{steps.size() == 1
                            ? steps[0].Text()
                            : Format("{} steps, from {}", steps.size(), steps[0].Text())};
    for (const Step& step : steps) report.bytes += BytesOf(plan_, step);
    return report;
  }

  GeneratedLaunch Make(const Generated& kernel, size_t depth) {
    KernelSource source =
        Writer(plan_, partition_.global, kernel, code_.constants, options_.sizes_vary).Write(depth);
    const auto [known, added] = functions_.try_emplace(source.text, functions_.size());
    for (const char letter : added ? source.text : std::string()) {
      letter == '$' ? code_.source += GpuCode::FunctionName(known->second) : code_.source += letter;
    }
    most_ports_ = std::max(most_ports_, source.ports.size());
    return {known->second,           kernel.blocks_per_row,   kernel.threads,
            4 * kernel.shared.words, std::move(source.ports), std::move(source.numbers)};
  }

  Address AddressOf(const Access& access) {
    const Storage& storage = plan_.storages[access.storage];
    Address address{storage.kind, storage.port, access.offset, access.per_pass};
    if (storage.kind == Storage::Kind::kConstant) address.offset += code_.constants.Add(storage);
    if (storage.kind == Storage::Kind::kScratch)
      address.offset += partition_.global.offsets.at(access.storage);
    return address;
  }

  int64_t AddTable(const Layout& layout) {
    const std::vector<int64_t> offsets = layout.Offsets();
    return code_.constants.Add(std::vector<int32_t>(offsets.begin(), offsets.end()));
  }

  ProductLaunch Make(const ProductStep& step) {
    const graph::Product& product = step.product;
    ProductLaunch launch{.out = AddressOf(step.out),
                         .groups = static_cast<int32_t>(product.groups),
                         .places = static_cast<int32_t>(product.places),
                         .outputs = static_cast<int32_t>(product.outputs),
                         .activation = product.activation,
                         .parameter = product.parameter};
    int64_t depth = 0;
    for (const Access& access : step.operands) {
      ProductLaunch::Operand& operand = launch.operands.emplace_back(AddressOf(access));
      if (!access.axes[0].broadcast()) operand.groups = AddTable(access.axes[0]);
      if (!access.axes[1].broadcast()) operand.places = AddTable(access.axes[1]);
      if (!access.axes[2].contiguous()) operand.terms = AddTable(access.axes[2]);
      operand.depth = static_cast<int32_t>(access.axes[2].size());
      operand.in_fours = InFours(access.axes);
      depth += Padded(operand.depth);
    }
    launch.weight_stride = static_cast<int32_t>((depth + 31) / 32 * 32);
    std::vector<float> weights(product.bias.size() * launch.weight_stride);
    const float* from = product.weights->data();
    for (size_t row = 0; row < product.bias.size(); ++row) {
      float* to = &weights[row * launch.weight_stride];
      for (const ProductLaunch::Operand& operand : launch.operands) {
        std::copy_n(from, operand.depth, to);
        from += operand.depth;
        to += Padded(operand.depth);
      }
    }
    launch.weights = code_.constants.Add(weights);
    if (hopper_ && options_.precision == DType::kF32 && product.outputs >= kHopperColumns[0] / 2 &&
        product.depth() >= SplitLayout::kSlice) {
      launch.split_weights = code_.constants.Add(SplitWeights(step));
    }
    launch.bias = code_.constants.Add(product.bias);
    return launch;
  }

  const Plan& plan_;
  const CompileOptions& options_;
  bool hopper_;
  Partition partition_;
  GpuCode code_;
  std::map<std::string, size_t> functions_;  // By their text.
  size_t most_ports_ = 0;
};

}  // namespace

Result<GpuCode> MakeGpuCode(const graph::Graph& graph, const CompileOptions& options, bool hopper,
                            std::vector<Error>& faults) {
  RONDO_ASSIGN(const Plan plan, MakePlan(graph, {.reads_outputs = options.one_row}, faults));
  return Maker(plan, options, hopper).Make();
}

}  // namespace rondo::engine::cuda
