// The activations that are both operators and choices of a recurrent node.
#pragma once

#include <string_view>

#include "server/loader/onnx/import/emitter.h"

namespace rondo::onnx::lowering {

struct Activation {
  // That of this name, in any case, with its default parameters.
  static Activation Named(std::string_view name);

  Value operator()(Emitter& b, const Value& x) const { return apply(b, x, *this); }

  std::string_view name;
  Value (*apply)(Emitter&, const Value&, const Activation&) = nullptr;
  int parameters = 0;  // How many of the next two it takes.
  double alpha = 0, beta = 0;
};

}  // namespace rondo::onnx::lowering
