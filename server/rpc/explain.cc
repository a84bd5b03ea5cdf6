#include "server/rpc/explain.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "base/text.h"

namespace rondo {
namespace {

Result<LoadedModel*> FindLoaded(const Version& version, std::string_view device) {
  const auto name = [](const auto& loaded) -> auto& { return loaded->device().name(); };
  const auto found =
      device.empty() ? version.loaded.begin() : std::ranges::find(version.loaded, device, name);
  if (found != version.loaded.end()) return found->get();
  return Fail(Code::kNotFound, "model {} is not on {}; it is on {}", Quoted(version.model->name),
              Quoted(device), Join(version.loaded | std::views::transform(name)));
}

// That a request could hold an input of that shape.
Status CheckShape(const Model& model, const Port& port, const Shape& shape,
                  const CallLimits& limits) {
  int64_t room = limits.message_bytes / SizeOf(port.type);
  for (const int64_t size : shape) {
    if (size < 1) return Invalid("each size of input {} needs to be 1 at least", Quoted(port.name));
    room /= size;
  }
  if (room == 0) {
    return Fail(Code::kResourceExhausted,
                "input {} of shape {} would have more than {} bytes (--max-message-bytes)",
                Quoted(port.name), ShapeText(shape), limits.message_bytes);
  }
  if (Fits(shape, port)) return {};
  return Invalid("input {} has shape {}; model {} needs {}", Quoted(port.name), ShapeText(shape),
                 Quoted(model.name), ShapeText(port.shape));
}

// For each of the model's inputs, the shape that the request gives, if any.
Result<std::vector<std::optional<Shape>>> ReadShapes(const Model& model,
                                                     const v1::ExplainRequest& request,
                                                     const CallLimits& limits) {
  const std::vector<Port>& ports = model.signature.inputs;
  std::vector<std::optional<Shape>> shapes(ports.size());
  for (const v1::TensorInfo& input : request.inputs()) {
    const auto port = std::ranges::find(ports, input.name(), &Port::name);
    if (port == ports.end()) {
      const auto name = [](const Port& own) { return Quoted(own.name); };
      return Invalid("model {} has no input {}; it has {}", Quoted(model.name),
                     Quoted(input.name()), Abridged(ports | std::views::transform(name)));
    }
    // Enough of the shape to be refused, if it is too long.
    const auto shape = input.shape() | std::views::take(kMaxRank + 1) | std::ranges::to<Shape>();
    RONDO_TRY(CheckShape(model, *port, shape, limits));
    shapes[port - ports.begin()] = shape;
  }
  return shapes;
}

}  // namespace

Status ExplainModel(const ServerContext& server, const v1::ExplainRequest& request,
                    v1::ExplainResponse& response, const std::function<bool()>& abandoned) {
  const int64_t streams = request.streams();
  if (streams < 0) return Invalid("streams is {}; it cannot be negative", streams);
  if (streams > server.limits.batch) {
    return Fail(Code::kResourceExhausted, "streams is {}; the limit is {} (--max-batch)", streams,
                server.limits.batch);
  }
  const auto [name, number] = ModelName::Parse(request.model());
  RONDO_ASSIGN(std::shared_ptr<const Version> version, server.runtime.Find(name, number));
  // Only a causal model's whole file has other shapes than those of a step.
  if (!request.inputs().empty()) version = version->For({}).shared_from_this();
  RONDO_ASSIGN(const LoadedModel* loaded, FindLoaded(*version, request.device()));
  RONDO_ASSIGN(const auto shapes, ReadShapes(*version->model, request, server.limits));
  RONDO_ASSIGN(*response.mutable_text(),
               loaded->Explain(std::max<int64_t>(streams, 1), shapes, abandoned));
  response.set_device(loaded->device().name());
  return {};
}

}  // namespace rondo
