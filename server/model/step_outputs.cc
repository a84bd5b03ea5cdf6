#include "server/model/step_outputs.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <ranges>
#include <utility>

namespace rondo {
namespace {

int64_t WidthOf(std::span<const Port> outputs) {
  int64_t width = 0;
  for (const Port& output : outputs) width += Elements(output.shape);
  return width;
}

Tensor& AddTensor(const Call& call, const Port& step, Reply& reply) {
  Shape shape = call.leading;
  shape.insert(shape.end(), step.shape.begin(), step.shape.end());
  return reply.tensors[step.name] = Tensor::Zeros(step.type, std::move(shape));
}

}  // namespace

Result<int64_t> CheckOutputsFit(const Call& call, std::span<const Port> outputs) {
  if (call.outputs.empty()) return 0;
  int64_t bytes = call.by_name ? 0 : WidthOf(outputs) * SizeOf(call.reply_type);
  for (const Port& output : outputs) {
    if (call.by_name && call.outputs.contains(output.name)) bytes += BytesOf(output);
  }
  if (__builtin_mul_overflow(bytes, Elements(call.leading), &bytes))
    bytes = std::numeric_limits<int64_t>::max();
  RONDO_TRY(CheckReplyBytes(bytes, {.message_bytes = call.reply_limit}));
  return std::max<int64_t>(bytes - call.ReplyBytes(), 0);
}

std::vector<OutputPlace> MakeOutputs(const Call& call, std::span<const Port> outputs,
                                     Reply& reply) {
  std::vector<OutputPlace> places(outputs.size());
  if (call.outputs.empty()) return places;
  if (call.by_name) {
    for (auto [place, output] : std::views::zip(places, outputs)) {
      if (!call.outputs.contains(output.name)) continue;
      place = {AddTensor(call, output, reply).bytes.data(), output.type, BytesOf(output)};
    }
    return places;
  }
  const Port y{"y", call.reply_type, {WidthOf(outputs)}};
  char* data = AddTensor(call, y, reply).bytes.data();
  const bool empty = Elements(call.leading) == 0;
  for (auto [place, output] : std::views::zip(places, outputs)) {
    place = {data, y.type, BytesOf(y)};
    if (!empty) data += Elements(output.shape) * SizeOf(y.type);
  }
  return places;
}

void FailRow(const Call& call, int64_t row, Error error, Reply& reply) {
  reply.failed_rows.emplace_back(row, std::move(error));
  for (Tensor& tensor : reply.tensors | std::views::values) {
    const int64_t bytes = std::ssize(tensor.bytes) / std::max<int64_t>(Elements(call.leading), 1);
    for (int64_t step = 0; step < call.lengths[row]; ++step)
      std::memset(tensor.bytes.data() + call.Position(row, step) * bytes, 0, bytes);
  }
}

}  // namespace rondo
