// The steps that one sequence has taken since its snapshot.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rondo/v1/rondo.pb.h"

namespace rondo {

// Every chunk passes through it, so for a steady sequence it only copies bytes.
class Journal {
 public:
  // The type and shape of a step. Equal kinds are one object, which outlives the journal.
  using Kind = std::pair<v1::DataType, std::vector<int64_t>>;

  struct Run {
    const Kind* kind = nullptr;
    int64_t steps = 0;
    std::string_view bytes;
  };

  void Reserve(size_t bytes) { bytes_.reserve(bytes); }
  // It keeps its room, unless that is far more than `usual_bytes`.
  void Clear(int64_t usual_bytes);

  void Append(const Run& run);

  // Neighbours differ in kind. They view the journal.
  std::vector<Run> Runs() const;

 private:
  struct Start {
    const Kind* kind;
    int64_t step;
    size_t byte;
  };

  std::string bytes_;
  int64_t steps_ = 0;
  const Kind* last_kind_ = nullptr;
  std::vector<Start> starts_;
};

}  // namespace rondo
