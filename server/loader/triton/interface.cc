#include "server/loader/triton/interface.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/text.h"

namespace rondo {
namespace {

using Control = TritonInterface::Control;

Result<Port> Find(const std::vector<Port>& ports, const std::string& name, std::string_view what) {
  const auto found = std::ranges::find(ports, name, &Port::name);
  if (found != ports.end()) return *found;
  const auto quoted = [](const Port& port) { return Quoted(port.name); };
  return Invalid("config.pbtxt has {} {}, which the model lacks; it has {}", what, Quoted(name),
                 Abridged(ports | std::views::transform(quoted)));
}

// How many sizes are open, and the product of the others. Zero for a size that no tensor has.
std::pair<int64_t, double> Capacity(const Shape& shape) {
  double product = 1;
  for (const int64_t size : shape)
    product *= size == kAnySize ? 1 : static_cast<double>(std::max<int64_t>(size, 0));
  return {std::ranges::count(shape, kAnySize), product};
}

bool MayBeEqual(const Shape& a, const Shape& b) {
  return std::ranges::equal(
      a, b, [](int64_t one, int64_t two) { return one == two || std::min(one, two) == kAnySize; });
}

Result<TritonInterface::Reshapes> Reshapes(
    const google::protobuf::RepeatedPtrField<v1::TritonSettings::Reshape>& given,
    const std::vector<Port>& ports, std::string_view what) {
  constexpr double kMostValues = 0x1p40;
  TritonInterface::Reshapes reshapes;
  for (const v1::TritonSettings::Reshape& reshape : given) {
    RONDO_ASSIGN(const Port port, Find(ports, reshape.name(), what));
    TwoShapes shapes{{reshape.outer().begin(), reshape.outer().end()},
                     {reshape.inner().begin(), reshape.inner().end()}};
    const auto capacity = Capacity(shapes.outer);
    if (capacity != Capacity(shapes.inner) || capacity.second < 1 ||
        capacity.second > kMostValues || shapes.outer.size() > kMaxRank) {
      return Invalid("config.pbtxt has a reshape of {} between {} and {}, whose sizes disagree",
                     Quoted(port.name), ShapeText(shapes.outer), ShapeText(shapes.inner));
    }
    if (port.shape.empty() && capacity.second == 1) {  // A scalar has no axis for the batch.
      std::ranges::fill(shapes.outer, 1);
      shapes.inner.clear();
    }
    if (!MayBeEqual(shapes.inner, port.shape)) {
      return Invalid(
          "config.pbtxt has a reshape of {} to {}, with any batch of max_batch_size; the model's "
          "is {}",
          Quoted(port.name), ShapeText(shapes.inner), ShapeText(port.shape));
    }
    reshapes[port.name] = std::move(shapes);
  }
  return reshapes;
}

Result<Port> PortOfControl(const Signature& signature, const std::string& name) {
  RONDO_ASSIGN(Port port, Find(signature.inputs, name, "the control_input"));
  std::ranges::replace(port.shape, kAnySize, 1);
  if (std::ranges::count(port.shape, 1) == std::ssize(port.shape)) return port;
  return Invalid("config.pbtxt has the control_input {}, which is {} and not one value",
                 Quoted(name), ShapeText(port.shape));
}

}  // namespace

Result<TritonInterface> InterfaceOf(const v1::TritonSettings& settings,
                                    const Signature& signature) {
  TritonInterface interface{.lists_controls = settings.beside_file()};
  RONDO_ASSIGN(interface.inputs,
               Reshapes(settings.inputs(), signature.inputs, "a reshape of the input"));
  RONDO_ASSIGN(interface.outputs,
               Reshapes(settings.outputs(), signature.outputs, "a reshape of the output"));
  for (const v1::TritonSettings::End& end : settings.end()) {
    RONDO_ASSIGN(const Port port, PortOfControl(signature, end.input()));
    interface.controls.push_back({port, Control::Kind::kEnd, end.no(), end.yes()});
  }
  for (const std::string& input : settings.sequence_id()) {
    RONDO_ASSIGN(const Port port, PortOfControl(signature, input));
    if (!IsIndex(port.type)) {
      return Invalid("config.pbtxt has CONTROL_SEQUENCE_CORRID for {}, which is no i32 or i64",
                     Quoted(input));
    }
    interface.controls.push_back({port, Control::Kind::kSequenceId});
  }
  return interface;
}

}  // namespace rondo
