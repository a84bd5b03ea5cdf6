#include "client/cli/tables.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "base/text.h"
#include "files/file.h"

namespace rondo::cli {
namespace {

bool TakesIntegers(const v1::ModelInfo& model) {
  return model.vocabulary_size() > 0 ||
         (!model.inputs().empty() && !model.inputs(0).type().contains('f'));
}

Tensor TensorOf(const Table& table, Shape shape, bool integers) {
  const std::vector<double>& values = table.values;
  if (integers)
    return Tensor::FromIntegers(std::move(shape),
                                std::vector<int64_t>(values.begin(), values.end()));
  return Tensor::FromFloats(std::move(shape), std::vector<float>(values.begin(), values.end()));
}

Status CheckWidth(const Table& table, int64_t width, const FileCall& call) {
  if (width <= 0 || table.columns == width) return {};
  const std::string names = Abridged(table.names | std::views::transform(Quoted));
  return Invalid(
      "{} has {} values in a step{}, but model {} takes {}{}{}", JsonString(call.input.native()),
      table.columns, table.names.empty() ? "" : Format(" ({})", names), Quoted(call.model), width,
      table.columns > width ? "; choose them with --columns" : "",
      width == 1 && table.columns == 2 ? ", or for decimal commas give --delimiter ';'" : "");
}

// For a graph of whole sequences: its input's shape, with the rows on the one axis that can be
// time.
Result<Shape> WholeShape(const Table& table, const v1::TensorInfo& input, const FileCall& call) {
  Shape shape(input.shape().begin(), input.shape().end());
  const std::string own = ShapeText(shape);
  const bool ends_in_time =
      table.columns == 1 && !shape.empty() && (shape.back() < 0 || shape.back() == table.rows);
  std::vector<size_t> fitting;
  if (ends_in_time) {
    fitting = {shape.size() - 1};
  } else if (!shape.empty()) {
    RONDO_TRY(CheckWidth(table, shape.back(), call));
    shape.back() = table.columns;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) {
      if (shape[axis] < 0 || shape[axis] == table.rows) fitting.push_back(axis);
    }
  }
  if (fitting.size() > 1 && table.rows > 1 && !call.batch_first && !call.time_first) {
    return Invalid(
        "model {} takes {}, which does not show where the steps go; give --batch-first or "
        "--time-first",
        Quoted(call.model), own);
  }
  if (!fitting.empty()) shape[call.batch_first ? fitting.back() : fitting.front()] = table.rows;
  for (int64_t& size : shape) size = size < 0 ? 1 : size;
  if (Elements(shape) == std::ssize(table.values)) return shape;
  return Invalid("{} has {} steps of {} values, which do not fit model {}, whose input is {}",
                 JsonString(call.input.native()), table.rows, table.columns, Quoted(call.model),
                 own);
}

}  // namespace

Result<Table> ReadTable(const FileCall& call, const v1::ModelInfo& model) {
  RONDO_ASSIGN(const std::string file, ReadFile(call.input));
  CsvOptions options = call.csv;
  options.integers = TakesIntegers(model);
  options.one_column = options.integers || model.input_size() == 1 || model.frame() > 0;
  Result<Table> table = ParseCsv(file, options);
  if (!table) return Invalid("{}: {}", JsonString(call.input.native()), table.error().message);
  // A column of times would pass for a second channel.
  if (model.has_pipeline() && call.csv.columns.empty()) RONDO_TRY(CheckWidth(*table, 1, call));
  return table;
}

Result<NamedTensors> TensorsOf(const Table& table, const v1::ModelInfo& model, FileCall& call) {
  const bool integers = TakesIntegers(model);
  if (model.engine() != "graph" || model.streamable()) {
    RONDO_TRY(CheckWidth(table, integers ? 1 : model.input_size(), call));
    call.time_first = !call.batch_first;
    Shape shape = call.batch_first ? Shape{1, table.rows} : Shape{table.rows, 1};
    if (!integers) shape.push_back(table.columns);
    return NamedTensors{{"x", TensorOf(table, std::move(shape), integers)}};
  }
  if (model.inputs_size() != 1) {
    return Invalid(
        "{} holds one input, but model {} takes {}; give them in a .npz or safetensors file",
        JsonString(call.input.native()), Quoted(call.model),
        Abridged(model.inputs() | std::views::transform(&v1::TensorInfo::name) |
                 std::views::transform(Quoted)));
  }
  RONDO_ASSIGN(Shape shape, WholeShape(table, model.inputs(0), call));
  call.batch_first = call.time_first = false;
  return NamedTensors{{model.inputs(0).name(), TensorOf(table, std::move(shape), integers)}};
}

}  // namespace rondo::cli
