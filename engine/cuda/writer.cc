// The frame of a kernel, and its maps and reductions.
#include "engine/cuda/writer.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

namespace rondo::engine::cuda {
namespace {

using graph::Layout;
using graph::Op;
using graph::Reduction;
using graph::Type;
using Kind = Instruction::Kind;

constexpr size_t kMostNumbers = 400;
constexpr int64_t kWarp = 32;

std::string OperandsOf(const Instruction& instruction) {
  std::string operands;
  for (int index = 0; index < instruction.operand_count(); ++index)
    operands += Format("{}v{}", index == 0 ? "" : ", ", instruction.operands[index]);
  return operands;
}

// What a reduction begins with.
graph::Scalar Neutral(Reduction reduction, Type type) {
  using Limits = std::numeric_limits<int64_t>;
  const int64_t integer = reduction == Reduction::kMax ? Limits::min()
                          : reduction == Reduction::kMin
                              ? Limits::max()
                              : int64_t{reduction == Reduction::kProduct};
  if (type == Type::kInteger) return {.integer = integer};
  const bool extreme = integer != 0 && integer != 1;
  return {.real = static_cast<double>(integer) *
                  (extreme ? std::numeric_limits<double>::infinity() : 1)};
}

}  // namespace

std::string Writer::Number(int64_t value) {
  if (!sizes_vary_ || value == 0 || value == 1 || !std::in_range<int32_t>(value) ||
      source_.numbers.size() == kMostNumbers) {
    return Format("({})", value);
  }
  source_.numbers.push_back(static_cast<int32_t>(value));
  return Format("arguments.numbers[{}]", source_.numbers.size() - 1);
}

std::string Writer::Offset(const Layout& layout, const std::string& index) {
  std::string sum = "0";
  int64_t block = layout.size();
  for (const Layout::Mode& mode : layout.modes()) {
    const bool outermost = block == layout.size();
    block /= mode.size;
    if (mode.stride == 0) continue;
    std::string digit = Format("unsigned({})", index);
    if (block > 1) digit += " / " + Number(block);
    if (!outermost) digit += " % " + Number(mode.size);
    sum += Format(" + int({}) * {}", digit, Number(mode.stride));
  }
  return "(" + sum + ")";
}

std::string Writer::Pointer(const Access& access) {
  const Storage& storage = plan_.storages[access.storage];
  std::string first;
  if (storage.kind == Storage::Kind::kPort) {
    const auto known = std::ranges::find(source_.ports, storage.port);
    const int64_t port = known - source_.ports.begin();
    first = Format("port{}", port);
    if (storage.moves)
      first += Format(" + pass0 * (arguments.rows * arguments.ports[{}].stride)", port);
    if (known == source_.ports.end()) source_.ports.push_back(storage.port);
  } else if (storage.kind == Storage::Kind::kConstant) {
    first = ConstantAt(constants_.Add(storage));
  } else if (InSharedMemory(access)) {
    first = "shared + " + Number(kernel_.shared.offsets.at(access.storage));
  } else {
    first = "scratch + " + Number(global_.offsets.at(access.storage));
  }
  std::string pointer = Format("(({}*)({}) + {}", TypeOf(access), first, Number(access.offset));
  for (size_t depth = 0; depth < access.per_pass.size(); ++depth) {
    if (access.per_pass[depth] != 0)
      pointer += Format(" + pass{} * {}", depth, Number(access.per_pass[depth]));
  }
  return pointer + ")";
}

std::string Writer::Literal(Type type, graph::Scalar value) {
  if (type == Type::kInteger) return Format("i64({}ULL)", static_cast<uint64_t>(value.integer));
  return Format("__uint_as_float({}U)", std::bit_cast<uint32_t>(static_cast<float>(value.real)));
}

void Writer::ForItems(int64_t count) {
  if (count <= threads_per_row() && !sizes_vary_)
    return Line("if (const unsigned item = first; item < {}) {{", count);
  Line("#pragma unroll 1\nfor (unsigned item = first; item < {}; item += stride) {{",
       Number(count));
}

KernelSource Writer::Write(size_t depth) && {
  const std::string blocks = Number(kernel_.blocks_per_row), words = Number(global_.words);
  WriteSteps(kernel_.steps, depth);
  const std::string body = std::exchange(text_, {});
  Line("struct Arguments$ {{ float* scratch; const float* constants; int* faults; int passes[{}];",
       Plan::kMostLoopDepth);
  Line("int rows, steps; Port ports[{}]; int numbers[{}]; }};", source_.ports.size() + 1,
       source_.numbers.size() + 1);
  Line("extern \"C\" __global__ void __launch_bounds__({}, {}) $(const Arguments$ arguments) {{",
       kernel_.threads, held_weights_ > 32 ? 2 : 4);
  Line("extern __shared__ __align__(16) float shared[];");
  Line("const i64 row = blockIdx.x / {};", blocks);
  Line("const unsigned first = blockIdx.x % {0} * {1} + threadIdx.x, stride = {0} * {1};", blocks,
       kernel_.threads);
  Line("float* const scratch = arguments.scratch + row * {};", words);
  for (size_t port = 0; port < source_.ports.size(); ++port)
    Line("float* const port{0} = RowOf(arguments.ports[{0}], row);", port);
  for (size_t loop = 0; loop < depth; ++loop)
    Line("const int pass{0} = arguments.passes[{0}];", loop);
  source_.text = text_ + "AwaitLastKernel();\n" + body + "}\n";
  return std::move(source_);
}

void Writer::WriteSteps(std::span<const Step> steps, size_t depth) {
  for (const Step& step : steps) {
    if (kernel_.barriers.contains(&step)) Line("__syncthreads();");
    Line("{{");
    if (const auto* loop = std::get_if<LoopStep>(&step.work); loop != nullptr && loop->is_scan) {
      WriteScan(*loop, depth);
    } else if (loop != nullptr) {
      std::string before = std::exchange(text_, {});
      std::string* const outer = std::exchange(before_loop_, &before);
      const int64_t held = std::exchange(in_registers_, outer ? in_registers_ : 0);
      Line("__syncthreads();");
      Line("#pragma unroll 1\nfor (int pass{0} = 0; pass{0} < {1}; ++pass{0}) {{", depth,
           CountOf(*loop));
      WriteSteps(loop->body, depth + 1);
      Line("__syncthreads();\n}}");
      held_weights_ = std::max(held_weights_, std::exchange(in_registers_, held));
      before_loop_ = outer;
      text_ = std::move(before) + text_;
    } else if (const auto* map = std::get_if<MapStep>(&step.work)) {
      Write(*map);
    } else if (const auto* reduce = std::get_if<ReduceStep>(&step.work)) {
      Write(*reduce);
    } else {
      Write(std::get<ProductStep>(step.work));
    }
    Line("}}");
  }
}

// The compiler moves no load past a store, so each thread would wait for one element at a time.
void Writer::WriteCopy(const MapStep& map) {
  const Access &from = map.code[0].access, &to = map.code[1].access;
  const int64_t count =
      sizes_vary_ ? 4
                  : std::min<int64_t>((map.size + threads_per_row() - 1) / threads_per_row(), 8);
  const std::string size = Number(map.size);
  const std::string each = Format(
      "#pragma unroll\nfor (unsigned at = 0, item = base; at < {}; ++at, item += stride) if (item "
      "< {})",
      count, size);
  Line("#pragma unroll 1\nfor (unsigned base = first; base < {}; base += {} * stride) {{", size,
       count);
  Line("{} held[{}];", TypeOf(from), count);
  Line("{} held[at] = {}[{}];", each, Pointer(from), Offset(from.axes[0], "item"));
  Line("{} {}[{}] = held[at];\n}}", each, Pointer(to), Offset(to.axes[0], "item"));
}

std::string Writer::Expression(const Instruction& instruction) {
  const auto& [kind, type, op, operands, access, number, fault] = instruction;
  if (instruction.has_access()) {
    const std::string entry =
        kind == Kind::kGather ? " + " + Offset(access.axes[0], OperandsOf(instruction)) : "";
    return Format("{}[{}{}]", Pointer(access), Offset(access.axes.back(), "item"), entry);
  }
  if (kind == Kind::kApply) return Format("op_{}({})", Name(op), OperandsOf(instruction));
  if (sizes_vary_ && type == Type::kFloat)
    return Format("__int_as_float({})",
                  Number(std::bit_cast<int32_t>(static_cast<float>(number.real))));
  return sizes_vary_ && std::in_range<int32_t>(number.integer) ? Number(number.integer)
                                                               : Literal(type, number);
}

void Writer::Write(const MapStep& map) {
  if (map.code.size() == 2 && map.code[0].kind == Kind::kLoad && map.size > threads_per_row() &&
      !InSharedMemory(map.code[0].access)) {
    return WriteCopy(map);
  }
  ForItems(map.size);
  std::string stores;  // They come last, so that no load waits for one.
  for (size_t at = 0; at < map.code.size(); ++at) {
    const Instruction& own = map.code[at];
    if (own.kind == Kind::kStore) {
      stores += Format("{} = {};\n", Expression(own), OperandsOf(own));
      continue;
    }
    Line("const {} v{} = {};", NameOf(own.type), at, Expression(own));
    if (own.fault != 0)
      Line("if (faults_{}({})) arguments.faults[row] = {};", Name(own.op), OperandsOf(own),
           own.fault);
  }
  text_ += stores + "}\n";
}

// Some neighbouring threads share each output: lanes of a warp, or a whole block.
void Writer::Write(const ReduceStep& step) {
  const int64_t size = step.operands[0].axes[0].size(), terms = step.operands[0].axes[1].size();
  const bool most = step.reduction == Reduction::kArgMax,
             places = most || step.reduction == Reduction::kArgMin;
  const int64_t useful = std::max(std::min(threads_per_row() / size, terms / 4), terms / 64);
  int64_t lanes =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(useful, 1, kWarp)));
  if (kernel_.blocks_per_row > 1 && terms >= 16 * kernel_.threads && !places)
    lanes = kernel_.threads;
  const Type type = plan_.storages[step.operands[0].storage].type;
  const Op op = OpOf(step.reduction);
  const std::string sum =
      op == Op::kAdd && type == Type::kFloat && terms > 512 * lanes ? "double" : NameOf(type);

  ForItems(lanes == 1 ? size : (size * lanes + kWarp - 1) / kWarp * kWarp);
  Line("const unsigned lane = item % {0}, output = min(item / {0}, {1} - 1U);", lanes,
       Number(size));
  std::string term;
  for (size_t index = 0; index < step.operands.size(); ++index) {
    const Access& operand = step.operands[index];
    Line("const {}* const x{} = {} + {};", NameOf(type), index, Pointer(operand),
         Offset(operand.axes[0], "output"));
    const std::string own = Format("x{}[{}]", index, Offset(operand.axes[1], "term"));
    term = index == 0 ? own : Format("op_mul({}, {})", term, own);
  }
  Line("{} total = {}; int place = 0;", sum,
       places ? "*x0" : Literal(type, Neutral(step.reduction, type)));
  Line("#pragma unroll {}", lanes == 1 && terms <= 16 && !sizes_vary_ ? terms : 4);
  Line("for (unsigned term = lane; term < {}; term += {}) {{", Number(terms), lanes);
  const std::string_view beats = most ? "other > total" : "other < total";
  Line("const {} other = {};", sum, term);
  places ? Line("if ({}) total = other, place = term;\n}}", beats)
         : Line("total = op_{}(total, other);\n}}", Name(op));
  Line("#pragma unroll\nfor (int apart = 1; apart < {}; apart *= 2) {{", std::min(lanes, kWarp));
  Line("const {} other = FromLane(total, apart);", sum);
  if (places) {
    Line("const int there = FromLane(place, apart);");
    Line("if ({} || (other == total && there < place)) total = other, place = there;\n}}", beats);
  } else {
    Line("total = op_{}(total, other);\n}}", Name(op));
  }
  if (lanes > kWarp) {
    Line("__shared__ {} totals[{}];", sum, lanes / kWarp);
    Line("if (lane % 32 == 0) totals[lane / 32] = total;\n__syncthreads();");
    Line(
        "for (int warp = 1; warp < {}; ++warp) total = op_{}(total, "
        "totals[warp]);\n__syncthreads();",
        lanes / kWarp, Name(op));
  }
  Line("if (item == output * {}) {}[output] = {};\n}}", lanes, Pointer(step.out),
       places ? "place" : "total");
}

}  // namespace rondo::engine::cuda
