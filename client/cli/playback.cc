#include "client/cli/playback.h"

#include <algorithm>
#include <mutex>
#include <ranges>
#include <thread>
#include <utility>

#include "base/format.h"
#include "client/cli/output_files.h"
#include "client/cli/progress.h"

namespace rondo::cli {
namespace {

// Any thread may call it.
class Replies {
 public:
  explicit Replies(Recording& recording)
      : recording_(recording),
        progress_(std::ranges::fold_left(recording.lengths(), 0.0, std::plus<double>()), "steps") {}

  void Take(const std::vector<StreamRequest::Chunk>& chunks, const Result<StreamReply>& reply) {
    const std::scoped_lock lock(mutex_);
    if (!status_) return;
    status_ = reply.and_then([&](const StreamReply& got) -> Status {
      if (!got.errors.empty()) return std::unexpected(got.errors.begin()->second);
      return recording_.Place(chunks, got);
    });
    for (const StreamRequest::Chunk& chunk : chunks) steps_ += chunk.length;
    progress_.Show(static_cast<double>(steps_));
  }

  void ClearProgress() {
    const std::scoped_lock lock(mutex_);
    progress_.Clear();
  }

  Status status() {
    const std::scoped_lock lock(mutex_);
    return status_;
  }

 private:
  Recording& recording_;
  std::mutex mutex_;  // Guards the recording's outputs, and all below.
  Status status_;
  Progress progress_;
  int64_t steps_ = 0;
};

StreamRequest RequestFor(const std::vector<int64_t>& lengths, const Window& window, int64_t chunk) {
  StreamRequest request;
  for (int64_t row = window.begin; row < window.end; ++row) {
    const int64_t rest = lengths[row] - window.first;
    if (window.first == 0) request.opens.push_back(row);
    if (window.first > 0 && rest <= 0) continue;
    request.chunks.push_back({static_cast<SequenceId>(row), std::min(rest, chunk)});
    if (rest <= chunk) request.closes.push_back(row);
  }
  return request;
}

void Send(const Recording& recording, const Window& window, int64_t chunk, rondo::Stream& stream,
          Replies& replies) {
  StreamRequest request = RequestFor(recording.lengths(), window, chunk);
  if (request.chunks.empty()) return;
  recording.Fill(window, std::move(request), [&](const StreamRequest& whole) {
    stream.Send(whole, [&replies, chunks = whole.chunks](const Result<StreamReply>& reply) {
      replies.Take(chunks, reply);
    });
  });
}

}  // namespace

OutputPlaces::OutputPlaces(const v1::ModelInfo& model, int64_t rows, int64_t steps, int64_t width,
                           bool batch_first)
    : steps_(model.frame() > 0 ? steps * width / model.frame() : steps),
      width_(width),
      frame_(model.frame()),
      batch_first_(batch_first),
      placed_(rows) {}

int64_t OutputPlaces::ValuesLeft(const std::vector<int64_t>& lengths) const {
  int64_t left = 0;
  for (const int64_t length : lengths) left += frame_ > 0 ? length * width_ % frame_ : 0;
  return left;
}

Result<std::vector<int64_t>> OutputPlaces::Next(const std::vector<StreamRequest::Chunk>& chunks,
                                                const StreamReply& reply) {
  std::vector<int64_t> places;
  for (const auto [index, chunk] : std::views::enumerate(chunks)) {
    const auto row = static_cast<int64_t>(chunk.id);
    const int64_t count = reply.frames.size() == chunks.size() ? reply.frames[index] : chunk.length;
    if (count > steps_ - placed_[row]) return ShapesChanged();
    for (int64_t step = placed_[row]; step < placed_[row] + count; ++step)
      places.push_back(batch_first_ ? row * steps_ + step : step * std::ssize(placed_) + row);
    placed_[row] += count;
  }
  return places;
}

Status Play(const Client& client, const FileCall& call, const Playback& playback,
            Recording& recording) {
  const int64_t rows = std::ssize(recording.lengths());
  const int64_t steps = rows == 0 ? 0 : std::ranges::max(recording.lengths());
  const int64_t count = std::min(playback.streams, rows);
  const int64_t chunk = playback.chunk.value_or(1);
  Replies replies(recording);
  std::vector<rondo::Stream> streams;
  streams.reserve(count);
  while (std::ssize(streams) < count)
    streams.push_back(client.OpenStream(call.model, playback.stream));

  auto due = std::chrono::steady_clock::now();
  for (int64_t first = 0; (first == 0 || first < steps) && replies.status(); first += chunk) {
    std::this_thread::sleep_until(due);
    due += std::chrono::round<std::chrono::nanoseconds>(playback.interval);
    for (int64_t at = 0; at < count; ++at) {
      const Window window{rows * at / count, rows * (at + 1) / count, first};
      Send(recording, window, chunk, streams[at], replies);
    }
  }
  int64_t resumptions = 0;
  for (rondo::Stream& stream : streams) {
    replies.status() ? stream.Wait() : stream.Cancel();
    resumptions += stream.resumptions();
  }
  replies.ClearProgress();
  RONDO_TRY(replies.status());
  std::string how = Format("{} sequences, {} resumptions", rows, resumptions);
  if (const int64_t left = recording.places().ValuesLeft(recording.lengths()); left > 0) {
    how += Format("; {} last values complete no frame and have no output, unless zeros follow them",
                  left);
  }
  return WriteOutputs(call, recording.outputs(), how);
}

Result<std::vector<int64_t>> ReadLengths(const std::optional<TensorView>& given, int64_t steps,
                                         int64_t rows) {
  if (!given) return std::vector<int64_t>(rows, steps);
  if (given->shape == Shape{rows} && IsIndex(given->type)) {
    std::vector<int64_t> lengths = given->ToIntegers();
    if (std::ranges::all_of(lengths, [&](int64_t n) { return n >= 0 && n <= steps; }))
      return lengths;
  }
  return Invalid("lengths needs to be {} integers from 0 to {}", rows, steps);
}

std::unexpected<Error> ShapesChanged() {
  return Fail(Code::kFailedPrecondition, "the model's shapes changed meanwhile; try again");
}

}  // namespace rondo::cli
