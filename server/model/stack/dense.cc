#include "server/model/stack/dense.h"

#include <algorithm>
#include <utility>

namespace rondo {
namespace {

using std::ranges::elements_of;

// What an activation costs for each value, in multiply-adds of a matrix product.
constexpr int64_t kActivationWork = 64;

}  // namespace

DenseLayers::DenseLayers(Backend& backend, std::span<const Operation> operations)
    : backend_(backend), operations_(operations), weights_(operations.size()) {
  for (size_t index = 0; index < operations.size(); ++index) {
    if (const auto* linear = std::get_if<Linear>(&operations[index])) {
      weights_[index] = {backend.Upload(linear->weight.values, linear->weight.extent),
                         backend.Upload(linear->bias.values, linear->bias.extent)};
    }
  }
}

void DenseLayers::Replace(const ParameterSource& parameters) const {
  for (size_t index = 0; index < operations_.size(); ++index) {
    if (const auto* linear = std::get_if<Linear>(&operations_[index])) {
      backend_.Copy(parameters(linear->weight.name), weights_[index].weight);
      backend_.Copy(parameters(linear->bias.name), weights_[index].bias);
    }
  }
}

Resumable DenseLayers::InWindows(int64_t rows, int64_t work_per_row,
                                 std::function<void(int64_t, int64_t)> work) const {
  const int64_t window =
      std::max<int64_t>(backend_.traits().window_work / std::max<int64_t>(work_per_row, 1), 1);
  for (int64_t first = 0; first < rows && backend_.ok(); first += window) {
    work(first, std::min(window, rows - first));
    co_yield {};
  }
}

Dropout DenseLayers::DropoutAt(const Trace& trace, size_t index) {
  return Dropout{trace.dropout.empty() ? 0 : trace.dropout[index], trace.key}.At(
      static_cast<int64_t>(index));
}

void DenseLayers::AddValue(const Matrix& value, Trace& trace) const {
  const Dropout dropout = DropoutAt(trace, trace.values.size());
  trace.undropped.push_back(value);
  trace.values.push_back(
      dropout.rate == 0 ? value : trace.owned.emplace_back(backend_.CopyOf(value, DType::kF32)));
  backend_.Drop(dropout, trace.values.back());
}

Resumable DenseLayers::Forward(Matrix x, Trace& trace) const {
  AddValue(operations_.empty() ? x : backend_.Dense(x, DType::kF32, trace.owned.emplace_back()),
           trace);
  for (size_t index = 0; index < operations_.size(); ++index) {
    x = trace.values.back();
    Buffer y;
    if (const auto* activation = std::get_if<Activation>(&operations_[index])) {
      y = backend_.Allocate(DType::kF32, {x.rows, x.columns});
      co_yield elements_of(
          InWindows(x.rows, x.columns * kActivationWork, [&](int64_t first, int64_t count) {
            backend_.Copy(x.Rows(first, count), y.Rows(first, count));
            backend_.Activate(*activation, y.Rows(first, count));
          }));
    } else if (std::holds_alternative<LastStep>(operations_[index])) {
      y = backend_.Allocate(DType::kF32, {trace.last_tokens.rows, x.columns});
      backend_.Copy(x, y, {.from_rows = trace.last_tokens});
    } else {
      const Weights& own = weights_[index];
      y = backend_.Allocate(DType::kF32, {x.rows, own.weight.rows});
      co_yield elements_of(InWindows(x.rows, own.weight.size(), [&](int64_t first, int64_t count) {
        backend_.Copy(own.bias.Repeated(count), y.Rows(first, count));
        backend_.Multiply(x.Rows(first, count), own.weight, y.Rows(first, count),
                          {.transpose_b = true, .add = !own.bias.empty()});
      }));
    }
    if (trace.pass == Pass::kForward) trace.owned.clear();
    AddValue(Matrix(trace.owned.emplace_back(std::move(y))), trace);
  }
}

Resumable DenseLayers::Backward(Buffer& gradient, const Trace& trace,
                                const GradientSink& sink) const {
  for (size_t index = operations_.size(); index-- > 0;) {
    backend_.Drop(DropoutAt(trace, index + 1), gradient);
    const Matrix& x = trace.values[index];
    if (const auto* activation = std::get_if<Activation>(&operations_[index])) {
      co_yield elements_of(
          InWindows(x.rows, x.columns * kActivationWork, [&](int64_t first, int64_t count) {
            backend_.ActivateBackward(*activation, trace.undropped[index + 1].Rows(first, count),
                                      gradient.Rows(first, count));
          }));
      continue;
    }
    Buffer dx = backend_.Zeros({x.rows, x.columns});
    if (const auto* linear = std::get_if<Linear>(&operations_[index])) {
      const Matrix& weight = weights_[index].weight;
      const Buffer dweight = sink ? backend_.Zeros(linear->weight.extent) : Buffer();
      const Buffer dbias = sink ? backend_.Zeros(linear->bias.extent) : Buffer();
      co_yield elements_of(InWindows(x.rows, weight.size(), [&](int64_t first, int64_t count) {
        const Matrix dy = gradient.Rows(first, count);
        backend_.Multiply(dy, weight, dx.Rows(first, count), {});
        backend_.Multiply(dy, x.Rows(first, count), dweight, {.transpose_a = true, .add = true});
        backend_.SumRows(dy, dbias);
      }));
      if (sink) {
        sink(linear->weight.name, dweight);
        sink(linear->bias.name, dbias);
      }
    } else {
      backend_.Copy(gradient, dx, {.to_rows = trace.last_tokens});
    }
    gradient = std::move(dx);
  }
  backend_.Drop(DropoutAt(trace, 0), gradient);
}

}  // namespace rondo
