// What the host keeps of a sequence between its chunks, beside the state on its device.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace rondo {

struct Leftover {
  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
  }

  // Those after the last complete frame. Of a pipeline: the inputs that a later step reads, and
  // then for each audio output the samples that its resampler will read.
  std::vector<float> values;
  // Of a pipeline: the sequence's rate, and its samples since it was opened or reset.
  int64_t sample_rate = 0, samples = 0;
};

// Null where there is nothing to keep.
using Remainder = std::shared_ptr<const Leftover>;

// That of the same sequence after a reset.
inline Remainder AfterReset(const Remainder& remainder) {
  if (!remainder || remainder->sample_rate == 0) return nullptr;
  return std::make_shared<const Leftover>(Leftover{.sample_rate = remainder->sample_rate});
}

}  // namespace rondo
