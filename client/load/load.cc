#include "client/load/load.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <memory>
#include <mutex>
#include <numbers>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

namespace rondo::load {
namespace {

using Clock = std::chrono::steady_clock;
using Done = std::move_only_function<void(Result<v1::Execution>)>;

constexpr int64_t kMaxElements = int64_t{1} << 29;
constexpr int64_t kMaxThreads = 1024;

v1::Execution ExecutionOf(const auto& reply) { return reply.execution; }

Result<v1::Execution> ExecutionUnlessFailed(StreamReply reply) {
  if (reply.errors.empty()) return std::move(reply.execution);
  return std::unexpected(reply.errors.begin()->second);
}

// Sends the same values again and again.
class Caller {
 public:
  // Its stream's sequences are open on return.
  static Result<std::unique_ptr<Caller>> Start(const Client& client, const Load& load,
                                               const v1::ModelInfo& model, int64_t index) {
    std::unique_ptr<Caller> caller(new Caller(client, load));
    const int64_t rows = std::min(load.batch, load.sequences - index * load.batch);
    caller->steps_ = rows * load.steps;
    const int64_t width = load.width > 0 ? load.width : model.input_size();
    if (width == 0) return Invalid("the graph leaves the size of a step open; give it as --width");
    const DType type = ParsePrecision(model.precision()).value_or(DType::kF32);
    if (load.method == Method::kStream) {
      RONDO_ASSIGN(caller->x_,
                   RandomTensor({caller->steps_ + (load.longer > 0 ? rows : 0), width}, type));
      // So that callers do not all change at once.
      caller->to_replace_ = caller->to_lengthen_ =
          std::fmod(static_cast<double>(index) * std::numbers::phi, 1);
      RONDO_TRY(caller->Open(index * load.batch, rows));
      return caller;
    }
    RONDO_ASSIGN(caller->x_, RandomTensor({load.steps, rows, width}, type));
    if (load.method == Method::kBackward) {
      Shape shape = {load.steps, rows, model.output_size()};
      if (model.last_step()) shape.erase(shape.begin());
      RONDO_ASSIGN(caller->dy_, RandomTensor(shape, type));
    }
    return caller;
  }

  // Makes the next message, and returns its steps.
  int64_t Prepare() {
    if (!stream_) return steps_;
    std::vector<StreamRequest::Chunk>& chunks = chunks_.chunks;
    const auto rows = static_cast<double>(chunks.size());
    const auto next = [&](size_t& at) -> auto& { return chunks[at++ % chunks.size()]; };
    chunks_.opens.clear();
    chunks_.closes.clear();
    for (to_replace_ += rows * std::min(load_.replaced * load_.interval.count(), 1.0);
         to_replace_ >= 1; --to_replace_) {
      SequenceId& id = next(replaced_).id;
      chunks_.closes.push_back(id);
      chunks_.opens.push_back(id += load_.sequences);
    }
    for (StreamRequest::Chunk& chunk : chunks) chunk.length = load_.steps;
    int64_t steps = steps_;
    for (to_lengthen_ += rows * load_.longer; to_lengthen_ >= 1; --to_lengthen_, ++steps)
      ++next(lengthened_).length;
    chunks_.x = {x_.type,
                 {steps, x_.shape[1]},
                 std::string_view(x_.bytes).substr(0, steps * x_.shape[1] * SizeOf(x_.type))};
    return steps;
  }

  // Waits for every reply, and returns how often the stream resumed.
  int64_t Finish() {
    if (!stream_) return 0;
    stream_->Wait();
    return stream_->resumptions();
  }

  // Only a stream's returns before `done` has run.
  void Send(Done done) {
    if (stream_) {
      return stream_->Send(chunks_, [done = std::move(done)](Result<StreamReply> reply) mutable {
        done(std::move(reply).and_then(ExecutionUnlessFailed));
      });
    }
    const Inputs inputs{.x = x_.view(), .time_first = true};
    done(load_.method == Method::kForward
             ? client_.Forward(load_.model, inputs).transform(ExecutionOf<ForwardReply>)
             : client_.Backward(load_.model, inputs, {dy_.view()})
                   .transform(ExecutionOf<BackwardReply>));
  }

 private:
  Caller(const Client& client, const Load& load) : client_(client), load_(load) {}

  Status Open(SequenceId first, int64_t rows) {
    StreamRequest opening;
    opening.opens.resize(rows);
    std::iota(opening.opens.begin(), opening.opens.end(), first);
    for (const SequenceId id : opening.opens) chunks_.chunks.push_back({id, load_.steps});
    stream_ = client_.OpenStream(load_.model, load_.stream);
    return stream_->Send(opening).and_then(ExecutionUnlessFailed).transform([](const auto&) {});
  }

  const Client& client_;
  const Load& load_;
  int64_t steps_ = 0;
  double to_replace_ = 0, to_lengthen_ = 0;  // The rows that are owed.
  size_t replaced_ = 0, lengthened_ = 0;
  Tensor x_, dy_;
  StreamRequest chunks_;
  std::optional<Stream> stream_;
};

// Any thread may call it.
class Tally {
 public:
  Tally(int64_t due, Clock::time_point began) : began_(began), report_{.due = due} {}

  Done Expect(Clock::time_point due, int64_t steps) {
    ++sent_;
    return [=, this](Result<v1::Execution> served) {
      const Seconds latency = Clock::now() - due;
      const std::scoped_lock lock(mutex_);
      report_.elapsed = due + latency - began_;
      if (!served) {
        if (report_.failed++ == 0) report_.first_error = served.error();
        return;
      }
      report_.steps += steps;
      report_.latency.Add(latency.count());
      report_.queue.Add(served->queue_seconds());
      report_.compute.Add(served->compute_seconds());
      report_.batch_size.Add(static_cast<double>(served->batch_size()));
      report_.last = *std::move(served);
    };
  }

  Report Read() {
    const std::scoped_lock lock(mutex_);
    report_.sent = sent_;
    return report_;
  }

 private:
  const Clock::time_point began_;
  std::atomic<int64_t> sent_ = 0;
  std::mutex mutex_;  // Guards the report.
  Report report_;
};

}  // namespace

Result<Tensor> RandomTensor(const Shape& shape, DType type) {
  if (Elements(shape) > kMaxElements) {
    return Invalid("a tensor of {} fits no message", ShapeText(shape));
  }
  std::vector<float> values(Elements(shape));
  std::minstd_rand random(Elements(shape));
  std::ranges::generate(values,
                        [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  return Tensor::FromFloats(shape, values, type);
}

Result<Report> Run(const Client& client, const Load& load,
                   const std::function<void(const Report&)>& on_progress) {
  const int64_t count = load.callers();
  const int64_t threads =
      load.method == Method::kStream
          ? std::clamp<int64_t>(std::thread::hardware_concurrency() / 4, 1, count)
          : count;
  if (threads > kMaxThreads) {
    return Invalid("{} callers would need a thread each, and the most is {}; raise the batch",
                   count, kMaxThreads);
  }
  RONDO_ASSIGN(const v1::ModelInfo model, client.FindModel(load.model));
  std::vector<std::unique_ptr<Caller>> callers(count);
  for (int64_t index = 0; index < count; ++index) {
    RONDO_ASSIGN(callers[index], Caller::Start(client, load, model, index));
  }

  const int64_t rounds = std::max<int64_t>(std::llround(load.duration / load.interval), 1);
  const Clock::time_point began = Clock::now();
  Tally tally(rounds * count, began);
  const auto pace = [&](int64_t thread) {
    for (int64_t round = 0; round < rounds; ++round) {
      for (int64_t index = thread; index < count; index += threads) {
        const auto due = began + std::chrono::round<Clock::duration>(
                                     load.interval * (round * count + index) / count);
        std::this_thread::sleep_until(due);
        if (Clock::now() > began + load.interval * rounds + load.grace) return;
        callers[index]->Send(tally.Expect(due, callers[index]->Prepare()));
      }
    }
  };
  std::vector<std::future<void>> pacers(threads);
  for (int64_t thread = 0; thread < threads; ++thread) {
    pacers[thread] = std::async(std::launch::async, pace, thread);
  }
  for (const std::future<void>& pacer : pacers) {
    while (pacer.wait_for(Seconds(1)) == std::future_status::timeout) on_progress(tally.Read());
  }
  int64_t resumptions = 0;
  for (const std::unique_ptr<Caller>& caller : callers) resumptions += caller->Finish();
  Report report = tally.Read();
  report.resumptions = resumptions;
  return report;
}

}  // namespace rondo::load
