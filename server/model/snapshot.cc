#include "server/model/snapshot.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

// A config's file has 1 MiB at most, and two of its characters can become a double.
constexpr size_t kMaxConfigBytes = 4 << 20;

}  // namespace

Snapshot Snapshot::Of(const Model& model, int64_t position, std::string_view state,
                      std::string_view remainder) {
  Snapshot snapshot{kFormat, model.name, model.version, model.identity.hash, position};
  snapshot.config = model.config;
  snapshot.frame = model.signature.frame;
  for (const Port& port : model.identity.snapshot) {
    snapshot.state.push_back({port.type, port.shape, state.substr(0, BytesOf(port))});
    state.remove_prefix(BytesOf(port));
  }
  if (remainder.empty()) return snapshot;
  snapshot.format = kFormatWithRemainder;
  snapshot.remainder = {DType::kF32, {std::ssize(remainder) / SizeOf(DType::kF32)}, remainder};
  return snapshot;
}

Status Snapshot::Check() const {
  if (format != (remainder ? kFormatWithRemainder : kFormat)) {
    return Invalid(
        "the snapshot has format {} and {} remainder; this server reads format {} without one, and "
        "format {} with one",
        format, remainder ? "a" : "no", kFormat, kFormatWithRemainder);
  }
  if (remainder && (remainder->type != DType::kF32 || remainder->shape.size() != 1 ||
                    remainder->bytes.empty())) {
    return Invalid("the snapshot's remainder is {} {}; it needs to be f32 [values], one at least",
                   Name(remainder->type), ShapeText(remainder->shape));
  }
  // Far enough from the end that no chunk overflows it.
  if (position < 0 || position > int64_t{1} << 62) {
    return Invalid("the snapshot's position is {}; it needs to be from 0 to 2^62", position);
  }
  if (config && config->size() > kMaxConfigBytes) {
    return Invalid("the snapshot's config has {} bytes; the limit is {}", config->size(),
                   kMaxConfigBytes);
  }
  return {};
}

bool Snapshot::IsOf(const Model& candidate) const {
  // A caller that takes a snapshot to a model of another name has chosen that one's frame.
  const bool keeps_frame = config && model == candidate.name;
  return model_hash == candidate.identity.hash &&
         (!keeps_frame || frame == candidate.signature.frame) &&
         (!candidate.has_callers_config || config == candidate.config);
}

Result<std::string> Snapshot::StateFor(const Model& model) const {
  const std::vector<Port>& layout = model.identity.snapshot;
  const auto fits = [](const TensorView& tensor, const Port& port) {
    return tensor.type == port.type && tensor.shape == port.shape;
  };
  if (!std::ranges::equal(state, layout, fits)) {
    const auto describe = std::views::transform([](const auto& tensor) {
      return Format("{} {}", Name(tensor.type), ShapeText(tensor.shape));
    });
    return Invalid("the snapshot's state is {}; model {} needs {}", Abridged(state | describe),
                   Quoted(model.name), Abridged(layout | describe));
  }
  if (remainder && remainder->shape[0] >= model.signature.frame) {
    return Fail(Code::kFailedPrecondition,
                "the snapshot has {} values of an incomplete frame; model {} needs a larger "
                R"("frame" than that in its config)",
                remainder->shape[0], Quoted(model.name));
  }
  std::string bytes;
  bytes.reserve(model.state_bytes());
  for (const TensorView& tensor : state) bytes += tensor.bytes;
  return bytes;
}

}  // namespace rondo
