// Follows a file's nodes with facts in place of tensors, and so writes the nodes of one step.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "server/loader/onnx/causal/rule.h"
#include "server/loader/onnx/causal/subgraphs.h"

namespace rondo::onnx::causal {

// The importer has taken the file, which bounds how deep and large its functions are. The file and
// the writer outlive it.
class Tracer {
 public:
  Tracer(const Model& file, Writer& writer);

  // From a fact for each of the file's inputs to one for each output.
  Facts Trace(std::span<const Fact> inputs);

  // Whether the file uses that input only as the first states of recurrences.
  bool IsFirstState(const std::string& input) const {
    return first_states_.contains(input) && !read_.contains(input);
  }

 private:
  struct Scope {
    const Fact& Find(const std::string& name) const;

    const Scope* outer = nullptr;
    bool is_main = false;
    std::map<std::string, Fact> facts;
  };

  Facts Run(const Nodes& nodes, Scope& scope, std::span<const std::string> outputs);
  Facts Run(const Node& node, const Scope& scope);
  Facts Apply(Operation& op);
  Facts Call(const Function& function, Operation& op);
  Facts If(const Node& node, const Scope& scope);
  Facts Branch(const Node& node, std::string_view name, const Scope& scope);
  // What the outputs inherit from the inputs, whatever their kinds.
  void PassOn(const Node& node, const Facts& inputs, const std::set<size_t>& first_states,
              Facts& outputs);

  const Model& file_;
  Writer& writer_;
  int64_t opset_ = 0;
  std::set<std::string> first_states_, read_;  // Inputs with those uses, and with any other.
};

}  // namespace rondo::onnx::causal
