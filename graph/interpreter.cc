#include "graph/interpreter.h"

#include <array>
#include <cmath>
#include <utility>

#include "graph/ports.h"

namespace rondo::graph {
namespace {

// The elements of a node: computed ones, or a constant's.
struct Source {
  Scalar operator[](int64_t index) const {
    if (constant == nullptr) return computed[index];
    if (type == Type::kFloat) return {.real = constant->floats[index]};
    return {.integer = constant->integers[index]};
  }

  Scalars Read(const View& view) const {
    Scalars values;
    for (const int64_t offset : view.Offsets()) values.push_back((*this)[offset]);
    return values;
  }

  Type type = Type::kFloat;
  const Scalar* computed = nullptr;
  const Constant::Values* constant = nullptr;
};

Source SourceOf(const Node& node, const Scalars& computed) {
  const auto* constant = node.as<Constant>();
  return {node.type, computed.data(), constant ? constant->values.get() : nullptr};
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// A row of a matrix times a vector, plus the row's bias.
template <typename T>
double Affine(const std::vector<T>& matrix, const std::vector<T>& bias, int64_t row,
              std::span<const Scalar> x) {
  double sum = bias.empty() ? 0 : bias[row];
  for (size_t at = 0; at < x.size(); ++at) sum += matrix[row * x.size() + at] * x[at].real;
  return sum;
}

// One step of one sequence, in place.
void AdvanceCell(Cell cell, const auto& weights, std::span<const Scalar> x, std::span<Scalar> h,
                 std::span<Scalar> c) {
  const int64_t units = std::ssize(h);
  const Scalars before(h.begin(), h.end());
  const auto fed = [&](int64_t gate, int64_t unit) {
    return Affine(weights[kWeightIh], weights[kBiasIh], gate * units + unit, x);
  };
  const auto own = [&](int64_t gate, int64_t unit, const Scalars& state) {
    return Affine(weights[kWeightHh], weights[kBiasHh], gate * units + unit, state);
  };
  const auto sum = [&](int64_t gate, int64_t unit) {
    return fed(gate, unit) + own(gate, unit, before);
  };
  Scalars reset = before;
  for (int64_t unit = 0; cell == Cell::kGruResetBefore && unit < units; ++unit) {
    reset[unit].real *= Sigmoid(sum(0, unit));
  }
  for (int64_t unit = 0; unit < units; ++unit) {
    double& out = h[unit].real;
    if (cell == Cell::kLstm) {
      double& kept = c[unit].real;
      kept = Sigmoid(sum(1, unit)) * kept + Sigmoid(sum(0, unit)) * std::tanh(sum(2, unit));
      out = Sigmoid(sum(3, unit)) * std::tanh(kept);
    } else if (IsGru(cell)) {
      const double gate = cell == Cell::kGru ? Sigmoid(sum(0, unit)) : 1;
      const double fresh = std::tanh(fed(2, unit) + gate * own(2, unit, reset));
      out = fresh + Sigmoid(sum(1, unit)) * (out - fresh);
    } else {
      out = sum(0, unit);
      out = cell == Cell::kRnnTanh      ? std::tanh(out)
            : cell == Cell::kRnnSigmoid ? Sigmoid(out)
                                        : std::max(out, 0.0);
    }
  }
}

// Computes one node from its operands' sources.
class Evaluator {
 public:
  using Values = Result<std::vector<Scalars>>;

  Evaluator(const Node& node, std::span<const Source> sources) : node_(node), sources_(sources) {}

  Values operator()(const auto&) { return Fail(Code::kInternal, "the node computes nothing"); }

  Values operator()(const Map& map) {
    std::array<Scalars, 3> operands;
    for (size_t index = 0; index < operands.size(); ++index) {
      operands[index] = index < sources_.size() ? Read(index) : Scalars();
    }
    const auto at = [&](size_t operand, int64_t index) {
      return operands[operand].empty() ? Scalar{} : operands[operand][index];
    };
    for (int64_t index = 0; index < node_.size; ++index) {
      const std::optional<Scalar> value =
          Apply(map.op, sources_.back().type, at(0, index), at(1, index), at(2, index));
      if (!value) return std::unexpected(FaultIn(map.op, node_.origin));
      out_[index] = *value;
    }
    return Done();
  }

  Values operator()(const Gather&) {
    const View& table = node_.operands[0];
    const Scalars indices = Read(1);
    const std::vector<int64_t> offsets = table.axes[1].Offsets();
    for (int64_t at = 0; at < node_.size; ++at) {
      out_[at] = sources_[0][table.offset + table.axes[0].At(indices[at].integer) + offsets[at]];
    }
    return Done();
  }

  Values operator()(const Join& join) {
    for (size_t index = 0; index < join.parts.size(); ++index) {
      const Scalars values = Read(index);
      const std::vector<int64_t> offsets = join.parts[index].layout.Offsets();
      for (size_t at = 0; at < values.size(); ++at) {
        out_[join.parts[index].offset + offsets[at]] = values[at];
      }
    }
    return Done();
  }

  Values operator()(const Reduce& reduce) {
    std::vector<std::vector<int64_t>> offsets;
    offsets.reserve(node_.operands.size());
    for (const View& view : node_.operands) offsets.push_back(view.axes[1].Offsets());
    Scalars terms(offsets[0].size());
    for (int64_t index = 0; index < node_.size; ++index) {
      for (size_t operand = 0; operand < offsets.size(); ++operand) {
        const View& view = node_.operands[operand];
        const int64_t first = view.offset + view.axes[0].At(index);
        for (size_t at = 0; at < terms.size(); ++at) {
          const Scalar own = sources_[operand][first + offsets[operand][at]];
          terms[at] = operand == 0 ? own : Combine(Op::kMul, terms[at], own);
        }
      }
      out_[index] = Collapse(reduce.reduction, terms);
    }
    return Done();
  }

  Values operator()(const Product& product) {
    Scalar* out = out_.data();
    for (int64_t place = 0; place < product.places; ++place) {
      for (int64_t group = 0; group < product.groups; ++group) {
        Scalars x;
        for (size_t index = 0; index < sources_.size(); ++index) {
          const View& view = node_.operands[index];
          const int64_t first = view.offset + view.axes[0].At(group) + view.axes[1].At(place);
          for (const int64_t offset : view.axes[2].Offsets()) {
            x.push_back(sources_[index][first + offset]);
          }
        }
        for (int64_t output = 0; output < product.outputs; ++output) {
          const double sum =
              Affine(*product.weights, product.bias, group * product.outputs + output, x);
          *out++ = Combine(product.activation, {.real = sum}, {.real = product.parameter});
        }
      }
    }
    return Done();
  }

  Values operator()(const Recurrence& layer) {
    auto next = out_.begin();
    for (const Scalars& result : Recur(layer.spec, *layer.weights))
      next = std::ranges::copy(result, next).out;
    return Done();
  }

  Values operator()(const TrainedRecurrence& layer) {
    std::vector<PerWeight<std::vector<double>>> weights(node_.operands[1].axes[0].size());
    for (const Weight weight : {kWeightIh, kWeightHh, kBiasIh, kBiasHh}) {
      const Scalars all = Read(sources_.size() - 4 + weight);
      for (size_t at = 0; at < all.size(); ++at)
        weights[at * weights.size() / all.size()][weight].push_back(all[at].real);
    }
    return Recur(layer.spec, weights);
  }

  Values operator()(const MatrixProduct&) {
    const Scalars a = Read(0), b = Read(1);
    const int64_t rows = node_.operands[0].axes[1].size(), depth = node_.operands[0].axes[2].size();
    const int64_t columns = node_.operands[1].axes[1].size();
    for (int64_t at = 0; at < node_.size; ++at) {
      const int64_t row = at / columns, column = row / rows * columns + at % columns;
      for (int64_t term = 0; term < depth; ++term)
        out_[at].real += a[row * depth + term].real * b[column * depth + term].real;
    }
    return Done();
  }

  Values operator()(const Scatter&) {
    const Scalars values = Read(0), indices = Read(1);
    const size_t width = values.size() / indices.size();
    for (size_t at = 0; at < values.size(); ++at)
      out_[indices[at / width].integer * width + at % width].real += values[at].real;
    return Done();
  }

  Values operator()(const Loop& loop) {
    std::vector<Scalars> inputs(sources_.size()), results(loop.body->outputs.size());
    for (int32_t index = 0; index < loop.carried; ++index) inputs[index] = Read(index);
    for (int64_t pass = 0; pass < loop.count; ++pass) {
      for (size_t index = loop.carried; index < inputs.size(); ++index) {
        const View& view = node_.operands[index];
        inputs[index] =
            sources_[index].Read({0, view.offset + view.axes[0].At(pass), {view.axes[1]}});
      }
      RONDO_ASSIGN(const std::vector<Scalars> outputs, Interpret(*loop.body, inputs));
      for (int32_t index = 0; index < std::ssize(outputs); ++index) {
        if (index < loop.carried) {
          results[index] = inputs[index] = outputs[index];
        } else {
          results[index].insert(results[index].end(), outputs[index].begin(), outputs[index].end());
        }
      }
    }
    return results;
  }

 private:
  Scalars Read(size_t operand) const { return sources_[operand].Read(node_.operands[operand]); }

  // Gives y, the last h and any last c.
  std::vector<Scalars> Recur(const LayerSpec& spec, const auto& weights) const {
    const Shape shape = node_.operands[0].shape();
    const int64_t steps = shape[0], batch = shape[1], ways = std::ssize(weights);
    const int64_t units = spec.hidden_size, cells = spec.c_size();
    const Scalars x = Read(0);
    Scalars y(steps * batch * ways * units), h = Read(1), c = cells > 0 ? Read(2) : Scalars();
    for (int64_t row = 0; row < ways * batch; ++row) {
      const int64_t way = row / batch;
      const std::span own = std::span(h).subspan(row * units, units);
      for (int64_t pass = 0; pass < steps; ++pass) {
        const int64_t token = (way == 0 ? pass : steps - 1 - pass) * batch + row % batch;
        AdvanceCell(spec.cell, weights[way], std::span(x).subspan(token * shape[2], shape[2]), own,
                    std::span(c).subspan(row * cells, cells));
        std::ranges::copy(own, &y[(token * ways + way) * units]);
      }
    }
    return {std::move(y), std::move(h), std::move(c)};
  }

  Values Done() {
    std::vector<Scalars> values;
    values.push_back(std::move(out_));
    return values;
  }

  // For operations that have no fault. Folding a product of constants is mostly the first two.
  Scalar Combine(Op op, Scalar a, Scalar b) const {
    if (sources_[0].type == Type::kFloat && op == Op::kAdd) return {.real = a.real + b.real};
    if (sources_[0].type == Type::kFloat && op == Op::kMul) return {.real = a.real * b.real};
    return Apply(op, sources_[0].type, a, b).value_or(Scalar{});
  }

  Scalar Collapse(Reduction reduction, const Scalars& terms) const {
    if (reduction != Reduction::kArgMax && reduction != Reduction::kArgMin) {
      Scalar total = terms[0];
      for (size_t at = 1; at < terms.size(); ++at) {
        total = Combine(OpOf(reduction), total, terms[at]);
      }
      return total;
    }
    int64_t best = 0;
    for (int64_t at = 1; at < std::ssize(terms); ++at) {
      const bool most = reduction == Reduction::kArgMax;
      if (Combine(Op::kLess, terms[most ? best : at], terms[most ? at : best]).real != 0) best = at;
    }
    return {.integer = best};
  }

  const Node& node_;
  std::span<const Source> sources_;
  Scalars out_ = Scalars(node_.size);
};

}  // namespace

Result<std::vector<Scalars>> Interpret(const Graph& graph, std::span<const Scalars> inputs) {
  std::vector<std::vector<Scalars>> values(graph.nodes.size(), std::vector<Scalars>(1));
  const auto source = [&](const View& view) {
    return SourceOf(graph.nodes[view.node], values[view.node][0]);
  };
  for (size_t id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph.nodes[id];
    if (const auto* input = node.as<Input>()) {
      values[id][0] = inputs[input->port];
    } else if (const auto* result = node.as<ResultOf>()) {
      values[id][0] = values[node.operands[0].node][result->output];
    } else if (!node.as<Constant>()) {
      std::vector<Source> sources(node.operands.size());
      std::ranges::transform(node.operands, sources.begin(), source);
      RONDO_ASSIGN(values[id], std::visit(Evaluator(node, sources), node.kind));
    }
  }
  std::vector<Scalars> outputs(graph.results.size());
  std::ranges::transform(graph.results, outputs.begin(),
                         [&](const View& result) { return source(result).Read(result); });
  return outputs;
}

Result<std::vector<Scalars>> Fold(const Node& node, std::span<const Node* const> operands) {
  std::vector<Source> sources;
  for (const Node* operand : operands) sources.push_back(SourceOf(*operand, {}));
  return std::visit(Evaluator(node, sources), node.kind);
}

Scalars ToScalars(const TensorView& tensor) {
  Scalars values(Elements(tensor.shape));
  if (TypeOf(tensor.type) == Type::kInteger) {
    ReadPort(tensor.bytes.data(), tensor.type, values.data(), Type::kInteger, std::ssize(values));
  } else if (tensor.type == DType::kBool) {
    for (size_t at = 0; at < values.size(); ++at) values[at].real = tensor.bytes[at] != 0 ? 1 : 0;
  } else {
    Convert(tensor.bytes.data(), tensor.type, values.data(), DType::kF64, std::ssize(values));
  }
  return values;
}

Tensor ToTensor(const Scalars& values, DType type, Shape shape) {
  Tensor tensor = Tensor::Zeros(type, std::move(shape));
  if (TypeOf(type) == Type::kInteger) {
    WritePort(values.data(), Type::kInteger, tensor.bytes.data(), type, std::ssize(values));
  } else if (type == DType::kBool) {
    for (size_t at = 0; at < values.size(); ++at) tensor.bytes[at] = values[at].real != 0 ? 1 : 0;
  } else {
    Convert(values.data(), DType::kF64, tensor.bytes.data(), type, std::ssize(values));
  }
  return tensor;
}

Error FaultIn(Op op, const std::string& origin) {
  return Invalid(
             "{} {}", origin.empty() ? "the graph" : origin,
             op == Op::kIndex ? "has an index that is out of range" : "divides an integer by zero")
      .error();
}

}  // namespace rondo::graph
