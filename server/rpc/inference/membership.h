// The sequence that a request of the Open Inference Protocol is of.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "server/model/call.h"
#include "server/rpc/inference/shared_memory.h"

namespace rondo {

struct Membership {
  Call::Place place() const {
    if (id.empty()) return Call::Place::kAlone;
    return start ? Call::Place::kStartOfSequence : Call::Place::kLaterInSequence;
  }

  std::string id;                      // Empty for a request of no sequence.
  std::optional<uint64_t> number = 0;  // The same, where it is no string.
  bool start = false, end = false;
};

Result<Membership> ReadMembership(const InferParameters& parameters);

}  // namespace rondo
