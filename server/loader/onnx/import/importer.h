// Turns an ONNX file into a graph, by a rule for each operator.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "base/result.h"
#include "base/tensor.h"
#include "graph/graph.h"
#include "onnx/onnx.pb.h"

namespace rondo::onnx {

namespace lowering {
struct Program;
}  // namespace lowering

// Immutable, so any thread may call it. Its graphs share its constants, and may outlive it.
class Importer {
 public:
  // Takes a file as Parse and FixConstants leave it, and needs no shapes. It fails with
  // kUnimplemented, naming the node at fault, where the engine cannot take the file at any size:
  // for an unknown operator or attribute, an exotic type, or a shape, a branch or a count of passes
  // that depends on an input's elements. A malformed file is kInvalidArgument. What a graph folds
  // may take `memory_bytes` besides some copies of the weights, up to the limit of any builder.
  //
  // A file that is opened `for_gradients` has weights among its inputs, and last a float that is
  // the key of its random numbers. Its graphs are only to be differentiated.
  static Result<std::shared_ptr<const Importer>> Open(Model file,
                                                      int64_t memory_bytes = int64_t{1} << 30,
                                                      bool for_gradients = false);

  Importer(std::shared_ptr<const lowering::Program> program, int64_t folded_bytes)
      : program_(std::move(program)), folded_bytes_(folded_bytes) {}

  // The graph of one call. There is a shape for each input that has no initializer, in the file's
  // order. The outputs have their true shapes and types, whatever the file declares. It fails with
  // kInvalidArgument where the shapes do not fit a node, and with kResourceExhausted past a limit.
  Result<graph::Graph> Import(std::span<const Shape> inputs) const;

  // An initializer of floats, or such a Constant node.
  struct Literal {
    DType type = DType::kF32;
    Shape shape;
    std::shared_ptr<const graph::Constant::Values> values;
    bool sets_shape = false;  // Whether a shape or a branch follows from its elements.
  };
  // Those outside any function whose names no other has.
  std::map<std::string, Literal> FloatLiterals() const;

 private:
  std::shared_ptr<const lowering::Program> program_;
  int64_t folded_bytes_;
};

}  // namespace rondo::onnx
