// The products that a kernel does for one row.
#include <algorithm>
#include <tuple>

#include "engine/cuda/writer.h"

namespace rondo::engine::cuda {
namespace {

using graph::Layout;

constexpr int64_t kMostHeldWeights = 64;
constexpr int64_t kMostTilesOfWarp = 2;  // More leave too few warps busy.

// [groups, 1 + depth, width], where the first row is the bias.
std::vector<float> PackByDepth(const graph::Product& product, int64_t width) {
  const int64_t depth = product.depth();
  std::vector<float> packed(product.groups * (1 + depth) * width);
  for (int64_t row = 0; row < product.groups * product.outputs; ++row) {
    float* column = &packed[row / product.outputs * (1 + depth) * width + row % product.outputs];
    column[0] = product.bias[row];
    for (int64_t at = 0; at < depth; ++at)
      column[(1 + at) * width] = (*product.weights)[row * depth + at];
  }
  return packed;
}

// For one operand, the registers of each lane: [groups, depth / 8, outputs / 8, lanes, 4]. They
// are two weights as TF32, and then their rests.
std::vector<float> PackForWarps(const graph::Product& product, int64_t first, int64_t depth,
                                int64_t tiles) {
  const int64_t steps = DivideUp(depth, 8);
  std::vector<float> packed(product.groups * steps * tiles * 128);
  for (int64_t row = 0; row < product.groups * product.outputs; ++row) {
    const int64_t group = row / product.outputs, output = row % product.outputs;
    for (int64_t at = 0; at < depth; ++at) {
      const float weight = (*product.weights)[row * product.depth() + first + at];
      const int64_t lane = output % 8 * 4 + at % 4;
      float* own =
          &packed[(((group * steps + at / 8) * tiles + output / 8) * 32 + lane) * 4 + at % 8 / 4];
      std::tie(own[0], own[2]) = SplitWeight(weight);
    }
  }
  return packed;
}

}  // namespace

std::string Writer::Activated(const graph::Product& product, const std::string& sum) {
  const std::string parameter = ", " + Literal(graph::Type::kFloat, {.real = product.parameter});
  return Format("op_{}({}{})", Name(product.activation), sum,
                Arity(product.activation) > 1 ? parameter : "");
}

void Writer::Write(const ProductStep& step) {
  const graph::Product& product = step.product;
  const bool fills_tiles = product.places >= 8 && product.outputs >= 8 && product.depth() >= 8;
  fills_tiles ? WriteByWarps(step) : WriteByThreads(step);
}

// A thread sums a few neighbouring outputs in a few places. In a loop, a thread that has only one
// such item keeps its weights in registers.
void Writer::WriteByThreads(const ProductStep& step) {
  const graph::Product& product = step.product;
  const int64_t size = product.groups * product.places * product.outputs,
                threads = threads_per_row();
  const int64_t outputs = size > threads && product.outputs > 2 ? 4 : size > threads ? 2 : 1;
  const int64_t places = size >= 16 * threads && product.places >= 4  ? 4
                         : size >= 8 * threads && product.places >= 2 ? 2
                                                                      : 1;
  const int64_t across = DivideUp(product.outputs, outputs),
                down = DivideUp(product.places, places);
  const int64_t items = product.groups * down * across, rows = 1 + product.depth();
  const std::string type = outputs == 1 ? "float" : Format("float{}", outputs),
                    down_text = Number(down);
  const std::string all = Format("((const {}*){} + item / {} / {} * {} + item % {})", type,
                                 ConstantAt(constants_.Add(PackByDepth(product, across * outputs))),
                                 across, down_text, rows * across, across);
  const bool held = before_loop_ != nullptr && items <= threads &&
                    in_registers_ + rows * outputs <= kMostHeldWeights;
  const std::string name = Format("held{}", in_registers_);
  if (held) {
    *before_loop_ += Format(
        "{} {}[{}];\n#pragma unroll\nfor (unsigned at = 0, item = min(first, {} - 1U); at < {}; "
        "++at) {}[at] = {}[at * {}];\n",
        type, name, rows, Number(items), rows, name, all, across);
    in_registers_ += rows * outputs;
  }
  const std::string weights = held ? name + "[at]" : Format("__ldg(weights + at * {})", across);

  ForItems(items);
  Line(
      "const unsigned output = item % {0} * {1}, place = item / {0} % {2}, group = item / {0} / "
      "{2};",
      across, outputs, down_text);
  Line("const {}* const weights = {};", type, all);
  const std::string each_place = Format("#pragma unroll\nfor (int p = 0; p < {}; ++p)", places);
  const std::string each =
      Format("{}\n#pragma unroll\nfor (int o = 0; o < {}; ++o)", each_place, outputs);
  const std::string count = Number(product.places);
  Line("float sums[{}][{}];\nint at = 0;\n{} own = {};\n{} sums[p][o] = ((float*)&own)[o];", places,
       outputs, type, weights, each);
  for (const Access& operand : step.operands) {
    Line("{{\nconst float* x[{}];", places);
    Line("{} x[p] = {} + {} + {};", each_place, Pointer(operand), Offset(operand.axes[0], "group"),
         Offset(operand.axes[1], Format("min(place + p * {}, {} - 1U)", down_text, count)));
    std::string offset = "0";
    int64_t inner = operand.axes[2].size();
    for (size_t digit = 0; const Layout::Mode& mode : operand.axes[2].modes()) {
      const int64_t most = 32 / places / std::min<int64_t>(outputs, 2);
      const int64_t unrolled = held || inner <= most ? mode.size : inner == mode.size ? most : 1;
      Line("#pragma unroll {0}\nfor (int k{1} = 0; k{1} < {2}; ++k{1})", unrolled, digit,
           mode.size);
      offset += Format(" + k{} * {}", digit++, Number(mode.stride));
      inner /= mode.size;
    }
    Line(
        "{{\n++at;\nown = {};\n{} sums[p][o] = fmaf(x[p][{}], ((float*)&own)[o], "
        "sums[p][o]);\n}}\n}}",
        weights, each, offset);
  }
  Line("{} if (place + p * {} < {} && output + o < {})", each, down_text, count, product.outputs);
  Line("{}[((place + p * {}) * {} + group) * {} + output + o] = {};\n}}", Pointer(step.out),
       down_text, product.groups, product.outputs, Activated(product, "sums[p][o]"));
}

// A warp takes 16 places by a few tiles of 8 outputs, on the tensor cores.
void Writer::WriteByWarps(const ProductStep& step) {
  const graph::Product& product = step.product;
  const int64_t down = DivideUp(product.places, 16), needed = DivideUp(product.outputs, 8);
  int64_t across = DivideUp(needed, kMostTilesOfWarp);
  while (across < needed && 2 * product.groups * down * across * 32 <= threads_per_row() / 2)
    ++across;
  const int64_t tiles = DivideUp(needed, across);
  across = DivideUp(needed, tiles);
  const std::string down_text = Number(down), count = Number(product.places);
  const std::string each_tile =
      Format("#pragma unroll\nfor (int tile = 0; tile < {}; ++tile)", tiles);
  const std::string each_value = "#pragma unroll\nfor (int at = 0; at < 4; ++at)";

  ForItems(product.groups * down * across * 32);
  Line(
      "const unsigned lane = item % 32, column = item / 32 % {0} * {1}, group = item / 32 / {0} / "
      "{2};",
      across, tiles, down_text);
  Line("const unsigned place = item / 32 / {} % {} * 16 + lane / 4;", across, down_text);
  Line("const unsigned output = column * 8 + lane % 4 * 2;\nfloat sums[{}][4];", tiles);
  Line("{}\n{} sums[tile][at] = __ldg({} + group * {} + min(output + tile * 8 + at % 2, {}U));",
       each_tile, each_value, ConstantAt(constants_.Add(product.bias)), product.outputs,
       product.outputs - 1);
  int64_t before = 0;
  for (const Access& operand : step.operands) {
    const int64_t depth = operand.axes[2].size(), steps = DivideUp(depth, 8);
    Line("{{\nconst uint4* const weights = (const uint4*){} + (group * {} + column) * 32 + lane;",
         ConstantAt(constants_.Add(PackForWarps(product, before, depth, across * tiles))),
         steps * across * tiles);
    Line("const float* x[2];\n#pragma unroll\nfor (int at = 0; at < 2; ++at) x[at] = {} + {} + {};",
         Pointer(operand), Offset(operand.axes[0], "group"),
         Offset(operand.axes[1], Format("min(place + at * 8, {} - 1U)", count)));
    Line("#pragma unroll {}\nfor (int step = 0; step < {}; ++step) {{\nInputs inputs;",
         steps <= 4 ? steps : 2, steps);
    Line("{} {{\nconst unsigned term = step * 8 + at / 2 * 4 + lane % 4;", each_value);
    Line("inputs.Set(at, {} ? x[at % 2][{}] : 0.f);\n}}",
         depth % 8 == 0 ? "true" : Format("term < {}", depth), Offset(operand.axes[2], "term"));
    Line("{} MultiplyAdd(sums[tile], inputs, __ldg(weights + (step * {} + tile) * 32));\n}}\n}}",
         each_tile, across * tiles);
    before += depth;
  }
  Line("{}\n{} if (place + at / 2 * 8 < {} && output + tile * 8 + at % 2 < {})", each_tile,
       each_value, count, product.outputs);
  Line("{}[((place + at / 2 * 8) * {} + group) * {} + output + tile * 8 + at % 2] = {};\n}}",
       Pointer(step.out), product.groups, product.outputs, Activated(product, "sums[tile][at]"));
}

}  // namespace rondo::engine::cuda
