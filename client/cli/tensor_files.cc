#include "client/cli/tensor_files.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>

#include "base/text.h"
#include "files/file.h"
#include "files/numpy.h"
#include "files/safetensors.h"

namespace rondo::cli {
namespace {

// One file serves every command: all but backward pass over the gradients in it.
constexpr std::array<std::string_view, 7> kNames = {"x", "lengths", "h0", "c0", "dy", "dhn", "dcn"};

Result<NamedTensors> Parse(std::string_view file) {
  if (!IsNpy(file)) return IsNpz(file) ? ParseNpz(file) : ParseSafetensors(file);
  RONDO_ASSIGN(Tensor x, ParseNpy(file));
  return NamedTensors{{"x", std::move(x)}};
}

}  // namespace

Result<NamedTensors> ReadTensors(const FileCall& call) {
  RONDO_ASSIGN(const std::string file, ReadFile(call.input));
  Result<NamedTensors> tensors = Parse(file);
  if (!tensors) return Invalid("{}: {}", JsonString(call.input.native()), tensors.error().message);
  return tensors;
}

Status CheckNativeNames(const FileCall& call, const NamedTensors& tensors) {
  const std::string file = JsonString(call.input.string());
  for (const auto& [name, tensor] : tensors) {
    if (!IsFloat(tensor.type) && !IsIndex(tensor.type)) {
      return Invalid(
          "{} in {} has type {}; it needs floats, or i32 or i64 for token ids and lengths",
          Quoted(name), file, Name(tensor.type));
    }
    if (std::ranges::contains(kNames, name)) continue;
    return Invalid(
        "{} has a tensor {}; an input file holds {}, or grad.y, grad.hn and grad.cn in place of "
        "the last three",
        file, Quoted(name), Join(kNames));
  }
  if (!tensors.contains("x")) return Invalid("{} has no tensor x", file);
  return {};
}

NamedTensors TakeGradients(const Result<v1::ModelInfo>& model, NamedTensors& tensors) {
  constexpr std::string_view kPrefix = "grad.";
  NamedTensors gradients;
  for (auto at = tensors.begin(); at != tensors.end();) {
    if (!at->first.starts_with(kPrefix) || (model && HasInput(*model, at->first))) {
      ++at;
      continue;
    }
    gradients[at->first.substr(kPrefix.size())] = std::move(at->second);
    at = tensors.erase(at);
  }
  return gradients;
}

bool HasInput(const v1::ModelInfo& model, std::string_view name) {
  const auto among = [&](const auto& ports) {
    return std::ranges::contains(ports, name, &v1::TensorInfo::name);
  };
  return among(model.inputs()) || among(model.states()) || among(model.held());
}

Status CheckTypeOfX(const v1::ModelInfo& model, const NamedTensors& tensors) {
  const auto x = tensors.find("x");
  if (x == tensors.end() || IsFloat(x->second.type) || IsIndex(x->second.type)) return {};
  const auto floats = [](const v1::TensorInfo& input) { return input.type().contains('f'); };
  if (model.vocabulary_size() > 0 || !std::ranges::all_of(model.inputs(), floats)) return {};
  return Invalid(
      "x has type {}; model {} needs floats: convert them as in its training, which for int16 "
      "audio is usually x / 32768",
      Name(x->second.type), Quoted(model.name()));
}

bool IsDerived(const v1::TensorInfo& state) { return state.name().starts_with("rondo/state/"); }

bool IsCausal(const v1::ModelInfo& model) { return std::ranges::any_of(model.states(), IsDerived); }

void NameOnlyInput(const v1::ModelInfo& model, NamedTensors& tensors) {
  // A well-known file lists its states and constants too, after the input that it streams.
  const bool alone = model.inputs_size() == 1 ||
                     (model.engine() == "graph" && model.streamable() && !IsCausal(model));
  if (!alone || !tensors.contains("x") || tensors.contains(model.inputs(0).name())) return;
  tensors[model.inputs(0).name()] = std::move(tensors.extract("x").mapped());
}

int64_t IntegerAt(const TensorView& tensor, int64_t index) {
  if (IsIndex(tensor.type)) return tensor.IntegerAt(index);
  int64_t bits = 0;
  std::memcpy(&bits, &tensor.bytes[index * SizeOf(tensor.type)], SizeOf(tensor.type));
  if (tensor.type == DType::kI8) return bits < 128 ? bits : bits - 256;
  return static_cast<int16_t>(bits);
}

std::vector<float> FloatsOf(const TensorView& tensor) {
  if (IsFloat(tensor.type)) return tensor.ToFloats();
  std::vector<float> values(Elements(tensor.shape));
  for (int64_t index = 0; index < std::ssize(values); ++index)
    values[index] = static_cast<float>(IntegerAt(tensor, index));
  return values;
}

std::optional<TensorView> Find(const NamedTensors& tensors, const std::string& name) {
  return tensors.contains(name) ? std::optional(tensors.at(name).view()) : std::nullopt;
}

Inputs InputsOf(const NamedTensors& tensors, const FileCall& call) {
  return {tensors.at("x").view(), Find(tensors, "lengths"), Find(tensors, "h0"),
          Find(tensors, "c0"),    call.batch_first,         call.time_first};
}

}  // namespace rondo::cli
