#include "server/rpc/inference/membership.h"

#include <utility>

#include "base/text.h"

namespace rondo {

Result<Membership> ReadMembership(const InferParameters& parameters) {
  constexpr size_t kMaxIdBytes = 256;
  Membership sequence;
  for (auto [name, flag] :
       {std::pair("sequence_start", &sequence.start), {"sequence_end", &sequence.end}}) {
    const auto found = parameters.find(name);
    if (found == parameters.end()) continue;
    if (!found->second.has_bool_param()) return Invalid("{} needs to be a bool", name);
    *flag = found->second.bool_param();
  }
  if (const auto found = parameters.find("sequence_id"); found != parameters.end()) {
    const inference::InferParameter& id = found->second;
    if (id.has_bool_param() || id.has_double_param() || id.string_param().size() > kMaxIdBytes) {
      return Invalid("sequence_id needs to be an integer, or a string of up to {} bytes",
                     kMaxIdBytes);
    }
    const uint64_t number = id.uint64_param() + static_cast<uint64_t>(id.int64_param());
    if (number != 0) sequence.id = std::to_string(number);
    if (!id.string_param().empty()) sequence.id = JsonString(id.string_param());
    sequence.number = id.string_param().empty() ? std::optional(number) : std::nullopt;
  }
  if (sequence.id.empty() && (sequence.start || sequence.end)) {
    return Invalid(
        "sequence_start and sequence_end need a sequence_id other than 0 or the empty string");
  }
  return sequence;
}

}  // namespace rondo
