#include "server/loader/onnx/stack/tracer.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/text.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/stack/constants.h"
#include "server/model/rearrange.h"

namespace rondo::onnx::stack {
namespace {

using Integers = std::vector<int64_t>;
using Symbols = std::vector<Symbol>;

constexpr int64_t kNoEnd = std::numeric_limits<int64_t>::max();
constexpr int64_t kExactInF32 = 1 << 24;
constexpr Size kOpenSteps{.steps = true};

bool IsZero(const rondo::Tensor& tensor) {
  return std::ranges::all_of(Converted(tensor.view(), DType::kF32).view().ToFloats(),
                             [](float value) { return value == 0; });
}

Symbol SymbolOf(const rondo::Tensor& tensor) {
  Symbol symbol{.elements = Size{0}};
  if (tensor.shape.size() > kMaxRank) Decline("takes a constant with too many axes");
  for (const int64_t size : tensor.shape) symbol.shape.push_back({size});
  if (IsFloat(tensor.type)) {
    if (!IsZero(tensor)) Decline("takes a constant other than zero, where no weight belongs");
    return symbol;
  }
  Sizes& list = symbol.elements.emplace<Sizes>();
  for (const int64_t value : Converted(tensor.view(), DType::kI64).view().ToIntegers())
    list.push_back({value});
  if (symbol.shape.size() > 1 || list.size() > kLongestList) symbol.elements = symbol.uniform();
  return symbol;
}

// A node, and what is known of its inputs.
struct Operands {
  bool Has(int index) const { return index < node.input_size() && !node.input(index).empty(); }
  bool IsConstant(int index) const {
    return Has(index) && trace.constants.contains(node.input(index));
  }
  Symbol operator[](int index) const { return trace.Find(Has(index) ? node.input(index) : ""); }
  int64_t Attribute(std::string_view name, int64_t absent) const {
    return IntegerAttribute(node, name, absent);
  }

  const rondo::Tensor& Weight(int index) const {
    if (!IsConstant(index)) Decline("has weights that are no constants");
    const rondo::Tensor& weight = trace.constants.at(node.input(index));
    if (weight.type != DType::kF32 || weight.bytes.empty()) Decline("has no weights in f32");
    return weight;
  }

  // An input in later opsets, and an attribute in earlier ones. Empty where there is neither.
  Integers List(int index, std::string_view name) const {
    if (const onnx::Attribute* given = FindAttribute(node, name))
      return {given->ints().begin(), given->ints().end()};
    Integers list;
    if (!Has(index)) return list;
    const Symbol given = (*this)[index];
    for (const Size size : given.list()) list.push_back(Fixed(size));
    return list;
  }

  const Node& node;
  Trace& trace;
};

// Changes of layout.

Symbols Identity(const Operands& in) {
  if (in.node.input_size() > 2) Decline("may be in training mode");
  return {in[0]};
}

Symbols ReshapeTo(const Operands& in) {
  const Symbol x = in[0];
  Sizes shape = in[1].list();
  for (size_t axis = 0; axis < std::min(shape.size(), x.shape.size()); ++axis) {
    if (shape[axis] == Size{0} && in.Attribute("allowzero", 0) == 0) shape[axis] = x.shape[axis];
  }
  if (const auto rest = std::ranges::find(shape, Size{-1}); rest != shape.end()) {
    *rest = {1};
    *rest = Product(x.shape) / Product(shape);
  }
  return {Reshape(x, shape)};
}

Symbol AsMatrix(const Symbol& x, int64_t axis) {
  const std::span shape(x.shape);
  const size_t rows = std::cmp_equal(axis, shape.size()) ? shape.size() : x.Axis(axis);
  return Reshape(x, {Product(shape.first(rows)), Product(shape.subspan(rows))});
}

Symbols Flatten(const Operands& in) { return {AsMatrix(in[0], in.Attribute("axis", 1))}; }

Symbols Squeeze(const Operands& in) {
  const Symbol x = in[0];
  const Integers axes = in.List(1, "axes");
  Sizes shape;
  for (size_t axis = 0; axis < x.shape.size(); ++axis) {
    const auto names = [&](int64_t given) { return x.Axis(given) == axis; };
    if (axes.empty() ? x.shape[axis] != Size{1} : std::ranges::none_of(axes, names))
      shape.push_back(x.shape[axis]);
  }
  if (axes.empty() && std::ranges::any_of(shape, &Size::open))
    in.trace.open_ranks.insert(in.node.output().begin(), in.node.output().end());
  return {Reshape(x, shape)};
}

Symbols Unsqueeze(const Operands& in) {
  const Symbol x = in[0];
  const Integers axes = in.List(1, "axes");
  Symbol wider{.shape = Sizes(x.shape.size() + axes.size(), Size{-1})};
  for (const int64_t axis : axes) wider.shape[wider.Axis(axis)] = {1};
  for (const Size size : x.shape) *std::ranges::find(wider.shape, Size{-1}) = size;
  return {Reshape(x, wider.shape)};
}

Symbols Permute(const Operands& in) {
  const Symbol x = in[0];
  Integers order = in.List(1, "perm");
  if (order.empty()) {
    for (int64_t axis = std::ssize(x.shape); axis-- > 0;) order.push_back(axis);
  }
  return {Transpose(x, order)};
}

Symbols Join(const Operands& in) {
  Symbol joined = in[0];
  const size_t axis = joined.Axis(in.Attribute("axis", 0));
  for (int index = 1; index < in.node.input_size(); ++index)
    joined = Concat(joined, in[index], axis);
  return {joined};
}

// Release 0.1.0 served a file as a graph where it cut any axis of the steps' fixed length in these
// ways. That file's hash and snapshots depend on it.
Symbol Cut(const Symbol& x, size_t axis, int64_t start, int64_t end, Size steps) {
  Symbol part = Slice(x, axis, start, end);
  if (std::holds_alternative<Data>(x.elements) && x.shape[axis] == steps &&
      ((start > 0 && start == steps.factor - 1) ||
       (part.shape[axis] != Size{1} && (start != 0 || end < kEndless)))) {
    Decline("takes a part of an axis that is as long as the steps");
  }
  return part;
}

bool IsLastIndex(const Symbol& index) {
  return std::holds_alternative<LastIndex>(index.elements) &&
         (index.shape.empty() || index.shape == Sizes{Size{1}});
}

// What lies from a LastIndex to that end.
Symbol FromLastIndex(const Symbol& x, size_t axis, Size end) {
  if (!std::holds_alternative<Data>(x.elements) || x.shape[axis] != kOpenSteps)
    Decline("takes the last step's index along another axis than that of the steps");
  return Slice(x, axis, -1, end == kOpenSteps ? kNoEnd : Fixed(end));
}

Symbols SliceAxes(const Operands& in) {
  Symbol x = in[0];
  if (in.Has(1) && IsLastIndex(in[1])) {
    const Sizes ends = in[2].list();
    const Integers axes = in.List(3, "axes"), strides = in.List(4, "steps");
    if (ends.size() != 1 || axes.size() > 1) Decline("has bounds that do not fit each other");
    if (!strides.empty() && strides != Integers{1}) Decline("has a stride");
    return {FromLastIndex(x, x.Axis(axes.empty() ? 0 : axes[0]), ends[0])};
  }
  const Integers starts = in.List(1, "starts"), ends = in.List(2, "ends");
  const Integers axes = in.List(3, "axes"), strides = in.List(4, "steps");
  if (!in.Has(1) && std::holds_alternative<Data>(x.elements)) Decline("is of an opset before 10");
  if (ends.size() != starts.size() || (!axes.empty() && axes.size() != starts.size()))
    Decline("has bounds that do not fit each other");
  if (std::ranges::count(strides, 1) != std::ssize(strides)) Decline("has a stride");
  for (int64_t index = 0; index < std::ssize(starts); ++index) {
    x = Cut(x, x.Axis(axes.empty() ? index : axes[index]), starts[index], ends[index],
            in.trace.layers.steps());
  }
  return {x};
}

Symbols Split(const Operands& in) {
  const Symbol x = in[0];
  const size_t axis = x.Axis(in.Attribute("axis", 0));
  Integers sizes = in.List(1, "split");
  const int count = in.node.output_size();
  if (std::max<size_t>(count, sizes.size()) > kLongestList) Decline("has too many outputs");
  if (sizes.empty()) sizes.assign(count, Fixed(x.shape[axis] / Size{count}));
  Symbols parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > Fixed(x.shape[axis]) - start) Decline("has sizes that do not fit");
    parts.push_back(Slice(x, axis, start, start + size));
    start += size;
  }
  return parts;
}

Symbols Gather(const Operands& in) {
  const Symbol indices = in[1];
  if (std::holds_alternative<Data>(indices.elements)) {
    const rondo::Tensor& table = in.Weight(0);
    if (in.Attribute("axis", 0) != 0 || table.shape.size() != 2 ||
        (in.trace.ids_were_floats && table.shape[0] > kExactInF32)) {
      Decline("is no embedding of the input's token ids");
    }
    return {in.trace.layers.Embed(indices, table)};
  }
  const Symbol x = in[0];
  const size_t axis = x.Axis(in.Attribute("axis", 0));
  std::optional<Symbol> taken;
  if (IsLastIndex(indices)) taken = FromLastIndex(x, axis, kOpenSteps);
  for (const int64_t index : taken ? Integers() : in.List(1, "indices")) {
    if (index != -1 && (index >= Fixed(x.shape[axis]) || index < -x.shape[axis].factor))
      Decline("takes index {}, which is past its axis", index);
    const Symbol one =
        Cut(x, axis, index, index == -1 ? kNoEnd : index + 1, in.trace.layers.steps());
    taken = taken ? Concat(*taken, one, axis) : one;
  }
  if (!taken) Decline("takes nothing");
  Sizes shape = taken->shape;
  if (indices.shape.empty()) shape.erase(shape.begin() + axis);
  return {Reshape(*taken, shape)};
}

Symbols Cast(const Operands& in) {
  const Symbol x = in[0];
  const std::optional<DType> to = TypeOf(static_cast<int32_t>(in.Attribute("to", 0)));
  const bool to_floats = to == DType::kF32, to_index = to && IsIndex(*to);
  bool keeps = to_index;
  if (const auto* data = std::get_if<Data>(&x.elements)) {
    const bool ids = in.trace.layers.AreIds(*data);
    const bool integers = ids || data->parts[0].role == Binding::Role::kLengths;
    keeps = to_floats || (integers && to_index);
    in.trace.ids_were_floats |= ids && to_floats;
  } else if (const auto* list = std::get_if<Sizes>(&x.elements)) {
    const auto fits = [](Size size) { return std::in_range<int32_t>(size.factor); };
    keeps &= to == DType::kI64 || std::ranges::all_of(*list, fits);
  } else if (!std::holds_alternative<LastIndex>(x.elements)) {
    keeps = (to_index && std::in_range<int32_t>(x.uniform().factor)) || x.uniform() == Size{0};
  }
  if (!keeps) Decline("may change a value");
  return {x};
}

// Arithmetic on sizes, and tensors that are filled with one value.

Symbols ShapeOf(const Operands& in) {
  const Sizes shape = in[0].shape;
  return {Slice({{{std::ssize(shape)}}, shape}, 0, in.Attribute("start", 0),
                in.Attribute("end", kNoEnd))};
}

Symbols SizeOf(const Operands& in) { return {{{}, Sizes{Product(in[0].shape)}}}; }

Symbols ReduceProd(const Operands& in) {
  const Symbol x = in[0];
  if (in.Attribute("noop_with_empty_axes", 0) != 0) Decline("may reduce nothing");
  const size_t rank = in.Attribute("keepdims", 1) != 0 ? x.shape.size() : 0;
  return {{Sizes(rank), Sizes{Product(x.list())}}};
}

Size Compute(std::string_view op, const Sizes& operands) {
  if (operands.size() != (op == "Where" ? 3 : 2)) Decline("has too many or too few inputs");
  const Size a = operands[0], b = operands[1];
  if (op == "Where") return Fixed(a) != 0 ? b : operands[2];
  if (op == "Mul") return a * b;
  if (op == "Div") return a.open() || b.factor <= 0 ? a / b : Size{a.factor / Fixed(b)};
  if (op == "Equal") return {(a.factor < 0) == (b.factor < 0) && Fixed(a) == Fixed(b) ? 1 : 0};
  Size sum;
  if (__builtin_add_overflow(Fixed(a), Fixed(op == "Sub" ? b * Size{-1} : b), &sum.factor))
    Decline("computes a size that no tensor has");
  return sum;
}

bool GivesLastIndex(std::string_view op, const std::vector<Sizes>& operands) {
  const auto are = [&](Size a, Size b) {
    return operands.size() == 2 && operands[0] == Sizes{a} && operands[1] == Sizes{b};
  };
  if (op == "Sub") return are(kOpenSteps, Size{1});
  return op == "Add" && (are(kOpenSteps, Size{-1}) || are(Size{-1}, kOpenSteps));
}

Symbols Elementwise(const Operands& in) {
  std::vector<Sizes> operands;
  Symbol result{.elements = Sizes()};
  for (int index = 0; index < in.node.input_size(); ++index) {
    if (in.IsConstant(index) && IsFloat(in.trace.constants.at(in.node.input(index)).type))
      Decline("computes what a native model does not");
    const Symbol operand = in[index];
    operands.push_back(operand.list());
    if (!operand.shape.empty() && Product(result.shape) == Size{1}) result.shape = operand.shape;
  }
  if (GivesLastIndex(in.node.op_type(), operands)) return {Symbol{result.shape, LastIndex{}}};
  const int64_t count = Fixed(Product(result.shape));
  for (int64_t place = 0; place < count; ++place) {
    Sizes at;
    for (const Sizes& list : operands) {
      if (list.size() != 1 && std::ssize(list) != count) Decline("has shapes that do not fit");
      at.push_back(list[place % list.size()]);
    }
    std::get<Sizes>(result.elements).push_back(Compute(in.node.op_type(), at));
  }
  return {result};
}

Symbol Filled(const Sizes& shape, Size value) {
  Symbol filled = Reshape({shape, value}, shape);
  const Size count = Product(shape);
  if (shape.size() <= 1 && !count.open() && std::cmp_less_equal(count.factor, kLongestList))
    filled.elements = Sizes(count.factor, value);
  return filled;
}

Symbols ConstantOfShape(const Operands& in) {
  const bool given = FindAttribute(in.node, "value") != nullptr;
  return {Filled(in[0].list(), given ? in.trace.Find(ValueName(in.node)).uniform() : Size{0})};
}

Symbols ExpandOrTile(const Operands& in) {
  const Symbol x = in[0];
  Sizes shape = in[1].list();
  if (shape.size() < x.shape.size())
    shape.insert(shape.begin(), x.shape.size() - shape.size(), {1});
  for (size_t back = 1; back <= x.shape.size(); ++back) {
    Size& size = shape[shape.size() - back];
    const Size own = x.shape[x.shape.size() - back];
    if (in.node.op_type() == "Tile" || own == Size{1} || size == Size{1}) {
      size = size * own;
    } else if (size != own) {
      Decline("has a shape that does not fit at every size");
    }
  }
  return {Filled(shape, x.uniform())};
}

// Layers.

Symbols Add(const Operands& in) {
  for (const int x : {0, 1}) {
    if (!in.IsConstant(x) && std::holds_alternative<Data>(in[x].elements))
      return {in.trace.layers.AddBias(in[x], in.Weight(1 - x))};
  }
  return Elementwise(in);
}

Symbols Linear(const Operands& in) {
  rondo::Tensor weight = in.Weight(1);
  const Shape shape = weight.shape;
  const bool gemm = in.node.op_type() == "Gemm";
  const auto scales = [](const Attribute& at) { return at.has_f() && at.f() != 1; };
  if (shape.size() != 2 || in.Attribute("transA", 0) != 0 || (gemm && in[0].shape.size() != 2) ||
      std::ranges::any_of(in.node.attribute(), scales)) {
    Decline("is no plain linear layer");
  }
  if (in.Attribute("transB", 0) == 0) {
    weight = SwapAxes(weight.view(), 1, shape[0], shape[1]);
    weight.shape = {shape[1], shape[0]};
  }
  const Symbol y = in.trace.layers.Multiply(in[0], std::move(weight));
  return {in.Has(2) ? in.trace.layers.AddBias(y, in.Weight(2)) : y};
}

Symbols Activation(const Operands& in) {
  return {in.trace.layers.Activate(in[0], absl::AsciiStrToLower(in.node.op_type()))};
}

Symbols Softmax(const Operands& in) {
  Layers& layers = in.trace.layers;
  const Symbol y =
      layers.Activate(in[0], in.node.op_type() == "Softmax" ? "softmax" : "log_softmax");
  if (in.trace.opset < 13) {
    layers.CheckFeatures(AsMatrix(y, in.Attribute("axis", 1)), 1);
  } else {
    layers.CheckFeatures(y, in.Attribute("axis", -1));
  }
  return {y};
}

Symbols Recurrent(const Operands& in) {
  const bool batch_first = in.Attribute("layout", 0) == 1;
  const auto turned = [&](const Symbol& x) {
    return batch_first ? Transpose(x, std::array<int64_t, 3>{1, 0, 2}) : x;
  };
  const CellKind kind = ReadCellKind(in.node);
  const CellWeights weights{in.Weight(kW), in.Weight(kR), in.Has(kB) ? &in.Weight(kB) : nullptr};
  if (in.Has(kPeepholes) && !IsZero(in.Weight(kPeepholes))) Decline("has peepholes");
  if (kind.op != "LSTM" && in.Has(kInitialC)) Decline("has too many inputs");
  Layers::RecurrentInputs inputs{turned(in[kX])};
  if (in.Has(kLengths)) inputs.lengths = in[kLengths];
  if (in.Has(kInitialH)) inputs.h = turned(in[kInitialH]);
  if (in.Has(kInitialC)) inputs.c = turned(in[kInitialC]);
  Symbols outputs = in.trace.layers.Recur(kind, inputs, weights);
  if (batch_first) outputs[0] = Transpose(outputs[0], std::array<int64_t, 4>{2, 0, 1, 3});
  for (Symbol& state : std::span(outputs).subspan(1)) state = turned(state);
  return outputs;
}

using Rule = Symbols (*)(const Operands&);

const std::map<std::string_view, Rule>& Rules() {
  static const std::map<std::string_view, Rule> rules = {
      {"Identity", Identity},   {"Dropout", Identity},   {"Cast", Cast},
      {"Reshape", ReshapeTo},   {"Flatten", Flatten},    {"Squeeze", Squeeze},
      {"Unsqueeze", Unsqueeze}, {"Transpose", Permute},  {"Concat", Join},
      {"Slice", SliceAxes},     {"Split", Split},        {"Gather", Gather},
      {"Shape", ShapeOf},       {"Size", SizeOf},        {"ReduceProd", ReduceProd},
      {"Sub", Elementwise},     {"Mul", Elementwise},    {"Div", Elementwise},
      {"Equal", Elementwise},   {"Where", Elementwise},  {"ConstantOfShape", ConstantOfShape},
      {"Expand", ExpandOrTile}, {"Tile", ExpandOrTile},  {"Add", Add},
      {"MatMul", Linear},       {"Gemm", Linear},        {"Relu", Activation},
      {"Tanh", Activation},     {"Sigmoid", Activation}, {"Softmax", Softmax},
      {"LogSoftmax", Softmax},  {"LSTM", Recurrent},     {"GRU", Recurrent},
      {"RNN", Recurrent}};
  return rules;
}

}  // namespace

Symbol Trace::Find(const std::string& name) const {
  if (const auto found = symbols.find(name); found != symbols.end()) return found->second;
  if (const auto found = constants.find(name); found != constants.end())
    return SymbolOf(found->second);
  Decline("needs {}, which no node before it gives", Quoted(name));
}

bool HasRule(const Node& node) { return IsStandard(node) && Rules().contains(node.op_type()); }

void Follow(const Node& node, Trace& trace) {
  const Rule rule = Rules().at(node.op_type());
  for (const std::string& input : node.input()) {
    if (!trace.open_ranks.contains(input)) continue;
    if (rule != Activation && rule != Identity) Decline("takes a value whose rank is open");
    trace.open_ranks.insert(node.output().begin(), node.output().end());
    trace.open_ranks.erase("");
  }
  Symbols outputs = rule({node, trace});
  for (int index = 0; index < std::min<int64_t>(node.output_size(), std::ssize(outputs)); ++index) {
    const std::string& name = node.output(index);
    if (name.empty()) continue;
    if (trace.constants.contains(name) ||
        !trace.symbols.emplace(name, std::move(outputs[index])).second)
      Decline("gives {}, which is already there", Quoted(name));
  }
}

}  // namespace rondo::onnx::stack
