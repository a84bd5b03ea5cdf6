// The files of tensors that the commands take: safetensors, .npz, or .npy for x alone.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/cli/commands.h"

namespace rondo::cli {

Result<NamedTensors> ReadTensors(const FileCall& call);
// That there is an x, and nothing that no command takes.
Status CheckNativeNames(const FileCall& call, const NamedTensors& tensors);
// Removes each "grad.NAME" that is no input of the model, and returns those by NAME.
NamedTensors TakeGradients(const Result<v1::ModelInfo>& model, NamedTensors& tensors);
bool HasInput(const v1::ModelInfo& model, std::string_view name);

// That an x of narrow integers, such as raw audio, is not meant for a model that needs floats.
Status CheckTypeOfX(const v1::ModelInfo& model, const NamedTensors& tensors);

// Whether the server has made that state of the model's nodes, so that no caller knows its name.
bool IsDerived(const v1::TensorInfo& state);
// Whether it is a file of whole sequences, which the server also runs step by step.
bool IsCausal(const v1::ModelInfo& model);

// Takes an x for a model's only input, as a .npy file needs.
void NameOnlyInput(const v1::ModelInfo& model, NamedTensors& tensors);

// Of a tensor of any type but floats.
int64_t IntegerAt(const TensorView& tensor, int64_t index);
// Of any type, and unscaled.
std::vector<float> FloatsOf(const TensorView& tensor);

std::optional<TensorView> Find(const NamedTensors& tensors, const std::string& name);
Inputs InputsOf(const NamedTensors& tensors, const FileCall& call);

}  // namespace rondo::cli
