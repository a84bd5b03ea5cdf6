#include "server/runtime/streams/testing.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "server/model/testing.h"

namespace rondo::testing {
namespace {

void Append(const reference::Steps& steps, int64_t first, int64_t count, std::vector<float>& to) {
  for (const auto& step : std::span(steps).subspan(first, count)) {
    to.insert(to.end(), step.begin(), step.end());
  }
}

StreamMessage MessageOf(const std::shared_ptr<const Draft>& draft) {
  StreamMessage message{.owner = draft,
                        .bytes = draft->x ? std::ssize(draft->x->bytes) : 0,
                        .model = draft->model,
                        .opens = draft->opens,
                        .h0 = draft->h0.transform(&Tensor::view),
                        .c0 = draft->c0.transform(&Tensor::view),
                        .forks = draft->forks,
                        .parents = draft->parents,
                        .chunks = draft->chunks,
                        .positions = draft->positions,
                        .lengths = draft->lengths,
                        .x = draft->x.transform(&Tensor::view),
                        .exports = draft->exports,
                        .closes = draft->closes};
  for (const auto& [id, saved] : draft->imports) {
    Snapshot snapshot{saved.format, "saved", 7, saved.hash, saved.position};
    for (const Tensor& tensor : saved.state) snapshot.state.push_back(tensor.view());
    message.imports.emplace_back(id, snapshot.Check().transform([&] { return snapshot; }));
  }
  return message;
}

}  // namespace

std::string Answer::Complaints() const {
  const auto text = [](const Error& of) { return Format("{}: {}", Name(of.code), of.message); };
  std::string all = accepted ? "" : text(accepted.error());
  for (const Error& error : errors | std::views::values) all += text(error);
  return all;
}

Caller::Caller(Streams& streams) : streams_(streams), stream_(streams.Open(*this)) {
  stream_->Start();
}

Caller::~Caller() {
  stream_->Cancel();
  std::ignore = Ending();
  streams_.Close(stream_);
}

bool Caller::may_send() {
  const std::scoped_lock lock(mutex_);
  return reading_;
}

void Caller::Send(Draft draft) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return std::exchange(reading_, false); });
  lock.unlock();
  stream_->Received(MessageOf(std::make_shared<Draft>(std::move(draft))));
}

Answer Caller::Receive() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return written_ || ending_; });
  Answer answer = std::move(written_).value();  // NOLINT(bugprone-unchecked-*): it throws.
  written_.reset();                             // NOLINT(bugprone-use-after-move)
  lock.unlock();
  stream_->Written();
  return answer;
}

Answer Caller::Ask(Draft draft) {
  Send(std::move(draft));
  return Receive();
}

Status Caller::Ending() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return written_ || ending_; });
    if (ending_) return *ending_;
    lock.unlock();
    Receive();
  }
}

void Caller::Read() {
  const std::scoped_lock lock(mutex_);
  reading_ = true;
  changed_.notify_all();
}

void Caller::Write(std::string_view /*model*/, StreamReply& reply) {
  Answer answer{.accepted = reply.accepted,
                .errors = {reply.errors.begin(), reply.errors.end()},
                .handover = reply.handover,
                .batch_size = reply.outcome != nullptr ? reply.outcome->batch_size : 0};
  if (reply.outcome != nullptr) answer.batch = reply.outcome->batch_counted;
  if (reply.y) answer.y = reply.y->view().ToFloats();
  for (const auto& [id, snapshot] : reply.snapshots) {
    Saved& saved = answer.snapshots[id];
    saved = {snapshot.format, std::string(snapshot.model_hash), snapshot.position};
    for (const TensorView& view : snapshot.state) {
      saved.state.push_back({view.type, view.shape, std::string(view.bytes)});
    }
  }
  const std::scoped_lock lock(mutex_);
  written_ = std::move(answer);
  changed_.notify_all();
}

void Caller::Finish(std::string_view /*model*/, const Status& status) {
  const std::scoped_lock lock(mutex_);
  ending_ = status;
  changed_.notify_all();
}

Script::Script(const Model& model, const std::vector<int64_t>& lengths)
    : problem_(Problem::Random(model.stack().spec, lengths)) {
  problem_.weights = model.stack().weights;
  for (reference::Inputs& sequence : problem_.sequences) {
    for (reference::Steps* state : {&sequence.h0, &sequence.c0}) {
      for (auto& layer : *state) std::ranges::fill(layer, 0);
    }
  }
  solved_ = problem_.Solve(Pass::kForward);
}

Draft Script::Feed(const std::vector<Chunk>& chunks, Draft draft) const {
  std::vector<float> x;
  for (const Chunk& chunk : chunks) {
    draft.chunks.push_back(chunk.as.value_or(chunk.id));
    draft.positions.push_back(chunk.position);
    draft.lengths.push_back(chunk.length);
    Append(problem_.sequences[chunk.id].x, chunk.position, chunk.length, x);
  }
  const int64_t width = problem_.spec.input_size;
  draft.x = Tensor::FromFloats({std::ssize(x) / width, width}, x);
  return draft;
}

std::string Script::Misses(const Answer& answer, const std::vector<Chunk>& chunks) const {
  std::vector<float> want;
  for (const Chunk& chunk : chunks) {
    Append(solved_[chunk.id].y, chunk.position, chunk.length, want);
    if (answer.errors.contains(chunk.as.value_or(chunk.id))) {
      std::fill(want.end() - chunk.length * problem_.spec.output_size(), want.end(), 0);
    }
  }
  if (answer.y.size() != want.size()) return "y has another size";
  return testing::Misses({{"y", answer.y}}, {{"y", want}}, problem_.spec.precision);
}

std::string Script::MissesLastState(const Saved& saved, SequenceId id) const {
  Results got, want;
  for (const auto& [name, steps] : {std::pair("hn", &solved_[id].hn), {"cn", &solved_[id].cn}}) {
    if (got.size() == saved.state.size()) break;
    const std::vector<float> values = saved.state[got.size()].view().ToFloats();
    got[name] = values;
    Append(*steps, 0, std::ssize(*steps), want[name]);
  }
  if (saved.position != std::ssize(solved_[id].y)) return "another position";
  return got.empty() ? "no state" : testing::Misses(got, want, problem_.spec.precision);
}

std::string Script::Play(Caller& caller, const std::vector<Chunk>& chunks, Draft draft) const {
  const Answer answer = caller.Ask(Feed(chunks, std::move(draft)));
  return answer.Complaints() + Misses(answer, chunks);
}

void StreamsTest::SetUp() {
  DevicesTest::SetUp();
  if (!runtime_) return;
  version_ = &Serve(lstm_);
  const auto now = [this] { return Clock::time_point(Clock::duration(now_)); };
  streams_ = std::make_unique<Streams>(*runtime_, StreamOptions{{}, kIdleLimit, now});
}

Model StreamsTest::Lstm(int64_t version) {
  BareStack stack = RandomStack({{Cell::kLstm, DType::kF32, 5, 12}, 2, 1});
  stack.weights = RandomWeights(stack.spec, version);
  Model model = ModelOf(std::move(stack));
  model.version = version;
  model.identity.hash = Format("hash{}", version);
  return model;
}

int64_t StreamsTest::UsedSlots() const {
  return std::ranges::fold_left(runtime_->devices() | std::views::transform(&Device::sequences),
                                int64_t{0}, std::plus());
}

}  // namespace rondo::testing
