// What is known of one of a file's values, for one sequence of any number of steps, T.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "graph/builder.h"
#include "onnx/onnx.pb.h"

namespace rondo::onnx::causal {

// Rules fail by throwing graph::BuildError. A message goes on from the name of a node.

// The node's result at some step depends on later steps, or on how many there are.
template <typename... Args>
[[noreturn]] void LooksAhead(std::format_string<const Args&...> format, const Args&... args) {
  graph::Throw(Code::kFailedPrecondition, format, args...);
}

// The node may be causal, but no rule proves it.
template <typename... Args>
[[noreturn]] void Decline(std::format_string<const Args&...> format, const Args&... args) {
  graph::Throw(Code::kUnimplemented, format, args...);
}

// The integer steps * T + rest.
struct Size {
  bool open() const { return steps != 0; }
  bool operator==(const Size&) const = default;

  int64_t steps = 0, rest = 0;
  // A slice stops at an empty tensor, so in a short sequence a length may be more than this. It is
  // never negative.
  bool at_least = false;
};

// No sequence that is sent whole has so many steps.
inline constexpr int64_t kEndless = int64_t{1} << 30;

// The same at every step, and whatever T is.
struct Fixed {
  bool operator==(const Fixed&) const = default;

  std::string input;  // Of which it is only a part, or another layout.
};

// A tensor with T + extra places along time. At step t, the step's tensor holds the places from t
// to t + newest, or where that is negative the one place t + newest. Padding in front is what lets
// it hold several. A place before the first holds no value of the file's.
struct Steps {
  int64_t width() const { return std::max<int64_t>(newest, 0) + 1; }
  bool operator==(const Steps&) const = default;

  int64_t axis = 0;
  int64_t outer = 1;  // Where other axes have been merged into that one: the size of those before.
  int64_t extra = 0, newest = 0;
  // The places up to t + known are right, whether or not the sequence goes on after step t.
  int64_t known = 0;
  bool at_least = false;  // As for a Size.
  std::string culprit;    // The node that has made `known` negative.
};

// Taken from the end of the sequence. At step t, it is what the file gives for the first t + 1.
struct Last {
  bool operator==(const Last&) const = default;

  std::string origin;
  bool is_state = false;  // Whether it is only last states, whose first ones are the file's inputs.
};

// Integers of which some follow from T. No step computes them.
using Sizes = std::vector<Size>;

// Why a value cannot be computed step by step, which matters only where an output needs it.
struct Refused {
  bool operator==(const Refused&) const { return false; }

  Error error;
};

struct Fact {
  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&kind);
  }
  // Not so for an optional input that is left out.
  bool given() const { return !name.empty() || !as<Fixed>(); }
  int64_t rank() const { return std::ssize(shape); }
  // In the whole sequence.
  Size SizeOf(int64_t axis) const;
  // The elements of a small constant, or of Sizes.
  Sizes ToSizes() const;
  std::vector<int64_t> ToIntegers() const;

  std::variant<Fixed, Steps, Last, Sizes, Refused> kind;
  // Of the tensor that stands for it in the file of one step.
  std::string name;
  DType type = DType::kF32;
  Shape shape;
  std::shared_ptr<const Tensor> constant;  // Where it is one, and small.
  bool zero = false;                       // Whether it is all zeros, which no training changes.
};

// The most elements of a constant that a fact holds, and of Sizes.
inline constexpr int64_t kMostElements = 256;

// The elements, whichever field has them. Of the 16-bit floats, only raw data.
rondo::Tensor Decode(const Tensor& tensor);
Tensor Encode(const TensorView& tensor);
bool IsAllZeros(const Tensor& tensor);

}  // namespace rondo::onnx::causal
