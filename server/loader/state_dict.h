// A file's tensors, and which of them a model has used.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "files/safetensors.h"
#include "server/model/model.h"

namespace rondo {

// Names here lack the "module." and "_orig_mod." that PyTorch's wrappers add. They are also found
// with them. A Parameter keeps the file's own name.
//
// Of tensors that are tied, safetensors' save_model stores one, and its metadata map each other
// name to that one's. Those other names are aliases here, and all of them give one Parameter.
class StateDict {
 public:
  static Result<StateDict> Create(NamedTensors tensors, const Metadata& metadata);

  // "fc.weight" from "fc" and "weight". The top-level module is "".
  static std::string Child(std::string_view module, std::string_view name);

  // Null where there is no such tensor.
  const Shape* FindShape(std::string_view name) const;
  // The shape of a matrix, or an error that names it.
  Result<Extent> ExtentOf(std::string_view name) const;

  // Uses a floating-point tensor of that shape. An error says that it is `meaning`.
  Result<Parameter> Take(std::string_view name, const Shape& shape, std::string_view meaning);
  // Drops a tensor, or all of a module's. Returns whether there was any.
  bool Ignore(std::string_view name);
  bool UsesAnyOf(std::string_view module) const;

  // The stored tensors that no name has been used for.
  const std::set<std::string>& unused() const { return unused_; }
  // Every name that has not been used itself, aliases too.
  const std::set<std::string>& unused_names() const { return unused_names_; }
  // The name under which the file stores it.
  const std::string& StoredName(std::string_view name) const;

 private:
  struct Entry {
    std::string name;  // In the file.
    Tensor tensor;
  };

  std::map<std::string, std::shared_ptr<const Entry>> entries_;
  std::set<std::string> unused_, unused_names_;
};

}  // namespace rondo
