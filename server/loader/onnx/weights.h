// Finds an ONNX file's weights among its constants, and takes them out or changes them.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "base/tensor.h"
#include "onnx/onnx.pb.h"

namespace rondo::onnx {

// Calls `visit` with the name and the tensor of each initializer and each Constant node of its
// graphs.
void ForEachConstant(Model& file, const std::function<void(const std::string&, Tensor&)>& visit);

// The names of the constants that are weights, if they hold floats.
//
// In a file from rondo.save, those are the initializers. In any other, a weight has an axis, and is
// more than a setting such as a batch norm's statistics or an exponent. A Constant node needs to
// feed a product, a convolution or a recurrence, unless the file has no initializer of floats.
std::set<std::string> FindWeights(Model& file);

// The names of the constants that first states of recurrences, or their peepholes, follow from.
std::set<std::string> FindFirstStates(const Model& file);

// Removes those initializers and Constant nodes.
void RemoveConstants(Model& file, const std::set<std::string>& names);

// Gives the tensor those values, in its own type.
void SetValues(const rondo::Tensor& values, Tensor& tensor);

}  // namespace rondo::onnx
