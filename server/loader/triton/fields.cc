#include "server/loader/triton/fields.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "server/loader/config.h"
#include "server/loader/triton/file_names.h"
#include "server/loader/triton/text.h"

namespace rondo {
namespace {

using google::protobuf::Message;

// Those of the names that the message sets.
std::vector<std::string> SetIn(const Message& message,
                               std::initializer_list<std::string_view> names) {
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  std::vector<std::string> set;
  for (const auto* field : fields) {
    if (std::ranges::contains(names, field->name())) set.emplace_back(field->name());
  }
  return set;
}

Status Refuse(const Message& message, std::initializer_list<std::string_view> names,
              std::string_view where = "") {
  const std::vector<std::string> set = SetIn(message, names);
  if (set.empty()) return {};
  return Invalid("config.pbtxt has {}{}, which would change a result, and which Rondo lacks",
                 Join(set), where);
}

Status CheckBackend(const triton::ModelConfig& config) {
  for (const auto& [key, value] :
       {std::pair("backend", config.backend()), {"platform", config.platform()}}) {
    if (value.empty() || value == "onnxruntime" || value == "onnxruntime_onnx" ||
        (value == "ensemble" && config.has_ensemble_scheduling())) {
      continue;
    }
    return Invalid(
        R"(config.pbtxt has the {} {}, which Rondo lacks; it serves ONNX files as the backend )"
        R"("onnxruntime" does)",
        key, Quoted(value));
  }
  return {};
}

Status CheckFields(const triton::ModelConfig& config) {
  RONDO_TRY(CheckBackend(config));
  RONDO_TRY(Refuse(config, {"batch_input", "batch_output", "cc_model_filenames", "model_operations",
                            "model_repository_agents"}));
  RONDO_TRY(Refuse(config.model_transaction_policy(), {"decoupled"}));
  RONDO_TRY(Refuse(config.sequence_batching(), {"iterative_sequence"}));
  for (const auto* tensors : {&config.input(), &config.output()}) {
    for (const triton::Tensor& tensor : *tensors) {
      const std::string where = " for " + Quoted(tensor.name());
      RONDO_TRY(Refuse(tensor, {"allow_ragged_batch", "is_shape_tensor", "is_non_linear_format_io"},
                       where));
      if (tensor.data_type() == triton::TYPE_STRING)
        return Invalid("config.pbtxt has TYPE_STRING{}, and Rondo has tensors of numbers", where);
    }
  }
  return {};
}

}  // namespace

Result<triton::ModelConfig> ReadTritonModel(const std::filesystem::path& folder) {
  const Result<std::string> text = ReadConfig(folder / kTritonConfigName);
  if (!text) return Invalid("config.pbtxt cannot be read: {}", text.error().message);
  triton::ModelConfig config;
  const TextFaults faults = ParseText(*text, config);
  if (!faults.error.empty()) return Invalid("config.pbtxt does not parse at {}", faults.error);
  RONDO_TRY(CheckFields(config));
  if (faults.unknown.empty()) return config;
  return Invalid("config.pbtxt has a field that Rondo does not know, at {}", faults.unknown[0]);
}

std::vector<std::string> NotesOnTuning(const triton::ModelConfig& config) {
  std::vector<std::string> names =
      SetIn(config, {"dynamic_batching", "instance_group", "metric_tags", "model_metrics",
                     "model_warmup", "optimization", "parameters", "response_cache", "runtime"});
  const auto add = [&](const Message& message, std::initializer_list<std::string_view> own) {
    for (std::string& name : SetIn(message, own)) {
      if (!std::ranges::contains(names, name)) names.push_back(std::move(name));
    }
  };
  add(config.sequence_batching(), {"max_sequence_idle_microseconds", "direct", "oldest"});
  for (const auto& state : config.sequence_batching().state())
    add(state, {"use_same_buffer_for_input_output", "use_growable_memory"});
  for (const triton::Tensor& output : config.output()) add(output, {"label_filename"});
  add(config.ensemble_scheduling(), {"max_inflight_requests"});
  if (names.empty()) return {};
  return {Format("what only tunes Triton in config.pbtxt is passed over: {}", Join(names))};
}

}  // namespace rondo
