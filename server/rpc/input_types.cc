#include "server/rpc/input_types.h"

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "server/model/first_states.h"
#include "server/model/rearrange.h"

namespace rondo {
namespace {

bool HasSameIntegers(const TensorView& converted, const TensorView& given) {
  const auto is_bool = [](char byte) { return byte == 0 || byte == 1; };
  if (converted.type == DType::kBool && !std::ranges::all_of(converted.bytes, is_bool))
    return false;
  return Converted(converted, given.type).bytes == given.bytes;
}

}  // namespace

Status ConvertToPortTypes(const Model& model, const CallLimits& limits, NamedViews& inputs,
                          NamedTensors& room) {
  // Such a model takes every type that Forward does, and replies in it.
  if (model.is_stack() && model.stack().bindings.empty()) return {};
  for (const std::vector<Port>& ports : {model.signature.inputs, FirstStatePorts(model)}) {
    for (const Port& port : ports) {
      const auto found = inputs.find(port.name);
      if (found == inputs.end()) continue;
      TensorView& given = found->second;
      if (given.type == port.type || IsFloat(given.type) != IsFloat(port.type)) continue;
      if (Elements(given.shape) * SizeOf(port.type) > limits.message_bytes) {
        return Fail(Code::kResourceExhausted,
                    "input {} would have more than {} bytes as {} (--max-message-bytes)",
                    Quoted(port.name), limits.message_bytes, Name(port.type));
      }
      const TensorView converted = (room[port.name] = Converted(given, port.type)).view();
      if (!IsFloat(port.type) && !HasSameIntegers(converted, given)) {
        return Invalid("input {} has a value that no {} holds; model {} needs that type",
                       Quoted(port.name), Name(port.type), Quoted(model.name));
      }
      given = converted;
    }
  }
  return {};
}

}  // namespace rondo
