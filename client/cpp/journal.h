// Steps of one sequence, copied out of their requests.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/v1/rondo.pb.h"

namespace rondo {

class Journal {
 public:
  // One tensor's share of a step.
  struct Part {
    std::optional<std::string> name;  // Absent for x.
    v1::DataType type = v1::DATA_TYPE_UNSPECIFIED;
    std::vector<int64_t> shape;
    size_t bytes = 0;

    auto operator<=>(const Part&) const = default;
  };
  // What the steps of one message have in common. Equal kinds are one object, which outlives the
  // journal.
  using Kind = std::vector<Part>;

  // Steps of one kind, each with its parts side by side.
  struct Run {
    const Kind* kind = nullptr;
    int64_t steps = 0;
    std::string_view bytes;
  };

  void Reserve(size_t bytes) {
    if (bytes_.capacity() < bytes) bytes_.reserve(bytes);
  }
  // It gives up its room.
  void Clear();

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

// The bound is past any server's limit, and far from overflow.
inline int64_t ClampLength(int64_t length) {
  return std::clamp<int64_t>(length, 0, int64_t{1} << 32);
}
int64_t StepsOf(const v1::Chunks& chunks);
int64_t BytesOf(const v1::Tensor& plain,
                const google::protobuf::Map<std::string, v1::Tensor>& named);
int64_t StepBytes(const v1::Chunks& chunks, int64_t steps);

// These are for chunks that have so many steps in all, and one at least.
Journal::Kind KindOf(const v1::Chunks& chunks, int64_t steps);
// Their bytes as a run has them. They view the chunks, or else `room`.
std::string_view PackSteps(const v1::Chunks& chunks, const Journal::Kind& kind, int64_t steps,
                           std::string& room);
// Adds a run's steps to the tensors of chunks that have none, or those of the same kind.
void UnpackSteps(const Journal::Run& run, v1::Chunks& chunks);

}  // namespace rondo
