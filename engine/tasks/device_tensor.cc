#include "engine/tasks/device_tensor.h"

#include <algorithm>
#include <utility>

#include "engine/back_ends.h"
#include "graph/ports.h"
#include "kernels/turn.h"

namespace rondo::engine {
namespace {

constexpr int64_t kPieceElements = 1 << 17;

// Calls move(first element, count, those elements on the device, the same in the host's memory).
Resumable InPieces(Backend& backend, DeviceTensor tensor, graph::Type held, auto move) {
  const int64_t each = SizeOf(held) / 4, size = tensor.words.columns / each;
  for (int64_t first = 0; first < size; first += kPieceElements) {
    if (first > 0 && Turn::IsOver()) co_yield {};
    const int64_t count = std::min(kPieceElements, size - first);
    const Matrix part = tensor.Part(first * each, count * each).AsMatrix(each);
    const Staged staged =
        IsOnHost(backend) ? Staged{part} : backend.Stage(part.type, {count, each});
    if (!backend.ok()) co_return;
    move(first, count, part, staged.data);
  }
}

}  // namespace

DeviceTensor DeviceTensor::Of(Buffer buffer) {
  const Matrix words{buffer.data, DType::kF32, 1, buffer.size()};
  return {words, std::make_shared<Buffer>(std::move(buffer))};
}

DeviceTensor DeviceTensor::Allocate(Backend& backend, graph::Type type, int64_t size) {
  return Of(backend.Allocate(DType::kF32, {1, size * SizeOf(type) / 4}));
}

// A GPU copies each row with few threads.
void CopyWords(Backend& backend, const Matrix& from, const Matrix& to) {
  constexpr int64_t kWidth = 256;
  const int64_t rows = from.size() / kWidth, rest = from.size() % kWidth;
  const Matrix source{from.data, DType::kF32, rows, kWidth},
      target{to.data, DType::kF32, rows, kWidth};
  backend.Copy(source, target);
  backend.Copy(source.Rows(rows, 1).Columns(0, rest), target.Rows(rows, 1).Columns(0, rest));
}

Resumable Upload(Backend& backend, TensorView from, graph::Type held, DeviceTensor& to) {
  to = DeviceTensor::Allocate(backend, held, Elements(from.shape));
  return InPieces(backend, to, held,
                  [&backend, from = std::move(from), held](int64_t first, int64_t count,
                                                           const Matrix& part, void* host) {
                    graph::ReadPort(&from.bytes[first * SizeOf(from.type)], from.type, host, held,
                                    count);
                    if (host != part.data) backend.Upload(host, part);
                  });
}

Resumable Download(Backend& backend, DeviceTensor from, graph::Type held, Tensor& to) {
  return InPieces(
      backend, std::move(from), held,
      [&backend, &to, held](int64_t first, int64_t count, const Matrix& part, void* host) {
        if (host != part.data) backend.Download(part, host);
        graph::WritePort(host, held, &to.bytes[first * SizeOf(to.type)], to.type, count);
      });
}

}  // namespace rondo::engine
