#include "server/model/snapshot.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo {

Snapshot Snapshot::Of(const Model& model, int64_t position, std::string_view state) {
  Snapshot snapshot{kFormat, model.name, model.version, model.identity.hash, position};
  for (const Port& port : model.identity.snapshot) {
    snapshot.state.push_back({port.type, port.shape, state.substr(0, BytesOf(port))});
    state.remove_prefix(BytesOf(port));
  }
  return snapshot;
}

Status Snapshot::Check() const {
  if (format != kFormat) {
    return Invalid("the snapshot has format {}; this server reads format {}", format, kFormat);
  }
  // Far enough from the end that no chunk overflows it.
  if (position < 0 || position > int64_t{1} << 62) {
    return Invalid("the snapshot's position is {}; it needs to be from 0 to 2^62", position);
  }
  return {};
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
  std::string bytes;
  bytes.reserve(model.state_bytes());
  for (const TensorView& tensor : state) bytes += tensor.bytes;
  return bytes;
}

}  // namespace rondo
