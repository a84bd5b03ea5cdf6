// A graph model compiled for one back end, at the shapes that its calls have had lately.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/executable.h"
#include "server/model/call.h"

namespace rondo {

// The preparation of each call that has those shapes.
struct CompiledStep : Preparation {
  std::vector<Shape> shapes;
  int64_t state_batch = 1;
  bool sizes_vary = false;

  std::shared_ptr<const engine::Compiled> compiled;
  std::vector<Port> outputs;  // The signature's, with their true types and shapes.
  int64_t work = 1;
};

// Any thread may call it. The back end and the model outlive it.
class ShapeCache {
 public:
  ShapeCache(const Backend& backend, const Model& model);

  // Comes first, and is slow: compiles the shapes that are known at load. They stay for good.
  Status CompileKnown();
  const std::shared_ptr<CompiledStep>& known() const { return known_; }

  // Null where the call's shapes are not here.
  std::shared_ptr<CompiledStep> Find(const Call& call);
  // Is slow where they are not. The shapes that were used least recently make room.
  Result<std::shared_ptr<CompiledStep>> FindOrCompile(const Call& call);

 private:
  Result<std::shared_ptr<CompiledStep>> Compile(const std::vector<Shape>& shapes,
                                                int64_t state_batch, bool sizes_vary) const;
  Result<std::shared_ptr<CompiledStep>> CompileUnmetered(const std::vector<Shape>& shapes,
                                                         int64_t state_batch,
                                                         bool sizes_vary) const;
  bool SizesVary(const Call& call) const;

  const Backend& backend_;
  const Model& model_;
  const GraphSource& source_;
  const bool has_open_sizes_;
  const int64_t room_;  // For the bytes of the recent ones.
  std::shared_ptr<CompiledStep> known_;

  std::mutex mutex_;                                 // Guards the one below.
  std::list<std::shared_ptr<CompiledStep>> recent_;  // The latest first.
};

}  // namespace rondo
