#include "server/loader/triton/settings.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "files/file.h"
#include "proto/inference_types.h"
#include "server/loader/folders.h"
#include "server/loader/triton/file_names.h"
#include "server/model/port.h"
#include "server/model/rearrange.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using Batching = triton::SequenceBatching;
using Sizes = google::protobuf::RepeatedField<int64_t>;

constexpr int64_t kMostFirstValues = 1 << 18;  // Of all states. Each snapshot's config has them.
constexpr int64_t kMostSize = 1 << 26;

Shape WithBatch(const triton::ModelConfig& config, const Sizes& sizes, int64_t batch) {
  Shape shape(sizes.begin(), sizes.end());
  if (config.max_batch_size() > 0) shape.insert(shape.begin(), batch);
  return shape;
}

void AddReshapes(const triton::ModelConfig& config,
                 const google::protobuf::RepeatedPtrField<triton::Tensor>& tensors,
                 google::protobuf::RepeatedPtrField<v1::TritonSettings::Reshape>& reshapes) {
  for (const triton::Tensor& tensor : tensors) {
    if (!tensor.has_reshape()) continue;
    const Shape outer = WithBatch(config, tensor.dims(), kAnySize);
    const Shape inner = InnerShape(config, tensor);
    v1::TritonSettings::Reshape& reshape = *reshapes.Add();
    reshape.set_name(tensor.name());
    reshape.mutable_outer()->Assign(outer.begin(), outer.end());
    reshape.mutable_inner()->Assign(inner.begin(), inner.end());
  }
}

// The file has the values as they lie in memory, and may go on after them.
Result<std::vector<double>> ReadValues(const Batching::InitialState& initial, int64_t count,
                                       const fs::path& folder) {
  const fs::path name = initial.data_file();
  const fs::path path = folder / kInitialStateFolder / name;
  if (std::error_code error; name != name.filename() || !fs::is_regular_file(path, error)) {
    return Invalid("the data_file {} is no file in {}", Quoted(initial.data_file()),
                   JsonString((folder / kInitialStateFolder).native()));
  }
  const std::string& type_name = triton::DataType_Name(initial.data_type());
  const std::optional<DType> type = ParseInferenceType(type_name.substr(type_name.find('_') + 1));
  if (!type) return Invalid("its initial_state has {}, which Rondo lacks", type_name);
  const int64_t needed = count * SizeOf(*type);
  if (FileSize(path) > kMostSize)
    return Invalid("the data_file {} has over {} bytes", Quoted(initial.data_file()), kMostSize);
  RONDO_ASSIGN(const std::string bytes, ReadFile(path));
  if (std::ssize(bytes) < needed) {
    return Invalid("the data_file {} has {} bytes, and needs {} for {} values of {}",
                   Quoted(initial.data_file()), bytes.size(), needed, count, type_name);
  }
  const Tensor wide =
      Converted({*type, {count}, std::string_view(bytes).substr(0, needed)}, DType::kF64);
  std::vector<double> values(count);
  std::memcpy(values.data(), wide.bytes.data(), wide.bytes.size());
  return values;
}

class SequenceReader {
 public:
  SequenceReader(const triton::ModelConfig& config, const fs::path& folder,
                 v1::TritonSettings& settings)
      : config_(config), folder_(folder), settings_(settings) {}

  Status Read() {
    const auto blame = [](std::string_view what, const std::string& name, const Error& error) {
      return Invalid("config.pbtxt's {} {}: {}", what, Quoted(name), error.message);
    };
    for (const Batching::State& state : config_.sequence_batching().state()) {
      if (const Status added = AddState(state); !added)
        return blame("state", state.input_name(), added.error());
    }
    for (const Batching::ControlInput& input : config_.sequence_batching().control_input()) {
      if (const Status added = AddControl(input); !added)
        return blame("control_input", input.name(), added.error());
    }
    if (settings_.state().empty()) AddFilled(kEmptyState, 0, 0);
    return {};
  }

 private:
  // Triton begins with 1 for each open size, unless an initial state has another.
  Status AddState(const Batching::State& state) {
    if (state.initial_state_size() > 1) return Invalid("it has more than one initial_state");
    const Batching::InitialState& initial = state.initial_state().empty()
                                                ? Batching::InitialState::default_instance()
                                                : state.initial_state(0);
    Shape shape = WithBatch(config_, initial.dims().empty() ? state.dims() : initial.dims(), 1);
    std::ranges::replace(shape, kAnySize, 1);
    if (std::ranges::any_of(shape, [](int64_t size) { return size < 1 || size > kMostSize; })) {
      return Invalid("it begins as {}; Rondo's states keep their sizes, which are from 1 to {}",
                     ShapeText(shape), kMostSize);
    }
    v1::StateConfig& pair = *settings_.add_state();
    pair.set_input(state.input_name());
    pair.set_output(state.output_name());
    pair.set_keep_output(
        std::ranges::contains(config_.output(), state.output_name(), &triton::Tensor::name));
    pair.mutable_shape()->Assign(shape.begin(), shape.end());
    if (!initial.has_data_file()) return {};
    first_values_ += std::ranges::fold_left(shape, 1.0, std::multiplies());
    if (first_values_ > kMostFirstValues)
      return Invalid("with its data_file, states begin from over {} values", kMostFirstValues);
    RONDO_ASSIGN(std::vector<double> first, ReadValues(initial, Elements(shape), folder_));
    while (!first.empty() && first.back() == 0) first.pop_back();
    pair.mutable_first()->Assign(first.begin(), first.end());
    return {};
  }

  // What a sequence's own course decides is a state, and so holds for every kind of call.
  Status AddControl(const Batching::ControlInput& input) {
    if (input.control_size() != 1) return Invalid("it needs one control");
    const Batching::Control& control = input.control(0);
    if (control.kind() == Batching::Control::CONTROL_SEQUENCE_CORRID) {
      settings_.add_sequence_id(input.name());
      return {};
    }
    std::vector<double> values(control.fp32_false_true().begin(), control.fp32_false_true().end());
    std::ranges::copy(control.int32_false_true(), std::back_inserter(values));
    std::ranges::copy(control.bool_false_true(), std::back_inserter(values));
    if (values.size() != 2)
      return Invalid("it needs two values in int32_false_true, fp32_false_true or bool_false_true");
    const double no = values[0], yes = values[1];
    if (control.kind() == Batching::Control::CONTROL_SEQUENCE_END) {
      v1::TritonSettings::End& end = *settings_.add_end();
      end.set_input(input.name());
      end.set_no(no);
      end.set_yes(yes);
    } else {
      AddFilled(input.name(), yes,
                control.kind() == Batching::Control::CONTROL_SEQUENCE_START ? no : yes);
    }
    return {};
  }

  void AddFilled(const std::string& input, double first, double next) {
    v1::StateConfig& state = *settings_.add_state();
    state.set_input(input);
    if (first != 0) state.add_first(first);
    state.set_next(next);
  }

  const triton::ModelConfig& config_;
  const fs::path& folder_;
  v1::TritonSettings& settings_;
  double first_values_ = 0;
};

}  // namespace

Result<v1::TritonSettings> SettingsOf(const triton::ModelConfig& config, const fs::path& folder) {
  v1::TritonSettings settings;
  AddReshapes(config, config.input(), *settings.mutable_inputs());
  AddReshapes(config, config.output(), *settings.mutable_outputs());
  if (config.has_sequence_batching()) RONDO_TRY(SequenceReader(config, folder, settings).Read());
  return settings;
}

Shape InnerShape(const triton::ModelConfig& config, const triton::Tensor& tensor) {
  return WithBatch(config, tensor.has_reshape() ? tensor.reshape().shape() : tensor.dims(),
                   kAnySize);
}

}  // namespace rondo
