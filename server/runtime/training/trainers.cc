#include "server/runtime/training/trainers.h"

#include <algorithm>
#include <latch>
#include <ranges>

#include "base/text.h"
#include "server/runtime/handles.h"

namespace rondo {
namespace {

constexpr int64_t kMaxWaitingTasks = 16;
constexpr size_t kRememberedEvictions = 4096;

// Why a trainer leaves a checkpoint that nobody asked for.
constexpr std::string_view kIdle = "idle", kStopped = "stopped";

std::string CheckpointOf(const std::string& id, std::string_view cause) {
  return Format("{}-{}", cause, id.substr(id.rfind('/') + 1));
}

}  // namespace

Trainers::Entry::Entry(std::string_view own, Trainer made, Clock::time_point now)
    : caller(own),
      trainer(std::move(made)),
      first{NewHandle(),
            trainer.state().model,
            trainer.device().name(),
            trainer.state().optimizer.settings,
            trainer.state().frozen | std::ranges::to<std::vector>(),
            trainer.state().precision,
            trainer.state().seed},
      steps(trainer.state().steps),
      used(now) {}

Trainers::Summary Trainers::Entry::Summarize() const {
  Summary summary = first;
  summary.steps = steps;
  return summary;
}

std::string Trainers::Entry::Describe() const {
  return Format("trainer {} of model {}{}", first.id, Quoted(first.model),
                caller.empty() ? "" : " and caller " + Quoted(caller));
}

std::optional<Trainers::Shortage> Trainers::FindShortage(std::string_view caller) const {
  const auto full = [](std::string message) {
    return Error{Code::kResourceExhausted, std::move(message)};
  };
  if (const int64_t share = options_.max_per_caller; share > 0 && std::ssize(List(caller)) >= share)
    return Shortage{full(Format("this caller has {} trainers (--max-caller-trainers)", share)),
                    caller};
  if (size() < options_.max_trainers) return std::nullopt;
  return Shortage{
      full(Format("the server has {} trainers (--max-trainers)", options_.max_trainers))};
}

Result<Trainers::Entry*> Trainers::FindIdle(const Shortage& shortage) const {
  const std::scoped_lock lock(mutex_);
  Entry* idlest = nullptr;
  for (const std::unique_ptr<Entry>& entry : entries_ | std::views::values) {
    if (entry->tasks > 0 || shortage.caller.value_or(entry->caller) != entry->caller) continue;
    if (idlest == nullptr || entry->used.load() < idlest->used.load()) idlest = entry.get();
  }
  if (entries_.empty()) return std::unexpected(shortage.error);
  if (idlest == nullptr)
    return Fail(shortage.error.code, "{}; delete a trainer", shortage.error.message);
  const Seconds idle = options_.now() - idlest->used.load();
  const bool expires = options_.idle_limit > Seconds(0);
  if (options_.write_checkpoint && expires && idle >= options_.idle_limit) return idlest;
  std::string otherwise;
  if (expires) {
    otherwise = options_.write_checkpoint
                    ? Format(", or wait until it has been idle for {:g} s (--idle-seconds)",
                             options_.idle_limit.count())
                    : ", or give the server --checkpoints, so that idle trainers can make room";
  }
  return Fail(shortage.error.code, "{}; {} has been idle for {:.0f} s, so delete it{}",
              shortage.error.message, idlest->Describe(), idle.count(), otherwise);
}

Status Trainers::Save(Entry& entry, std::string_view cause) const {
  return WithinMemory([&] {
    return entry.trainer.WholeState().and_then([&](const TrainerState& state) {
      return options_.write_checkpoint(entry.caller, CheckpointOf(entry.first.id, cause), state);
    });
  });
}

Status Trainers::MakeRoom(const Shortage& shortage) {
  while (true) {
    RONDO_ASSIGN(Entry* const entry, FindIdle(shortage));
    const std::string& id = entry->first.id;
    const Clock::time_point used = entry->used;
    Status saved;
    entry->thread.Post([&] { saved = Save(*entry, kIdle); });
    entry->thread.Flush();
    if (!saved) {
      return Fail(shortage.error.code, "{}; {} is idle, but leaves no checkpoint, so delete it: {}",
                  shortage.error.message, entry->Describe(), saved.error().message);
    }
    std::unique_lock lock(mutex_);
    if (entry->tasks > 0 || entry->used.load() != used) continue;  // Its caller has come back.
    evicted_.push_back(id);
    if (evicted_.size() > kRememberedEvictions) evicted_.pop_front();
    const std::unique_ptr<Entry> removed = std::move(entries_.extract(id).mapped());
    lock.unlock();
    return {};
  }
}

Result<Trainers::Summary> Trainers::Add(std::string_view caller,
                                        const std::function<Result<Trainer>()>& make) {
  if (const std::optional shortage = FindShortage(caller)) RONDO_TRY(FindIdle(*shortage));
  // Before any trainer goes, so that a bad request costs nobody theirs.
  Result<Trainer> trainer = make();
  while (!trainer && trainer.error().code == Code::kResourceExhausted) {
    RONDO_TRY(MakeRoom({trainer.error()}));
    trainer = make();
  }
  if (!trainer) return std::unexpected(trainer.error());
  if (const std::optional shortage = FindShortage(caller)) RONDO_TRY(MakeRoom(*shortage));
  auto entry = std::make_unique<Entry>(caller, *std::move(trainer), options_.now());
  Summary summary = entry->Summarize();
  const std::scoped_lock lock(mutex_);
  if (stopped_) return Fail(Code::kUnavailable, "the server is stopping; train on another");
  entries_[summary.id] = std::move(entry);
  return summary;
}

Result<Trainers::Entry*> Trainers::Find(std::string_view caller, const std::string& id) const {
  const auto found = entries_.find(id);
  if (found != entries_.end() && found->second->caller == caller) return found->second.get();
  if (std::ranges::contains(evicted_, id)) {
    return UnknownHandle(
        "trainer", id,
        Format("it was idle (--idle-seconds) and made room for another; resume its checkpoint {}",
               Quoted(CheckpointOf(id, kIdle))));
  }
  std::unexpected<Error> unknown = UnknownHandle("trainer", id, "it was deleted");
  if (options_.write_checkpoint && id.contains('/') && !id.starts_with(ReplicaName())) {
    unknown.error().message += Format("; if that one has stopped, resume the checkpoint {}",
                                      Quoted(CheckpointOf(id, kStopped)));
  }
  return unknown;
}

Status Trainers::Post(std::string_view caller, const std::string& id,
                      std::move_only_function<Reply(Trainer&)> task) {
  const std::scoped_lock lock(mutex_);
  RONDO_ASSIGN(Entry* const entry, Find(caller, id));
  if (stopped_) {
    return Fail(Code::kUnavailable, "the server is stopping; resume the checkpoint {} on another",
                Quoted(CheckpointOf(id, kStopped)));
  }
  if (entry->tasks >= kMaxWaitingTasks) {
    return Fail(Code::kResourceExhausted, "{} calls wait for this trainer; wait for their replies",
                kMaxWaitingTasks);
  }
  ++entry->tasks;
  entry->thread.Post([this, entry, task = std::move(task)]() mutable {
    Reply reply = task(entry->trainer);
    entry->steps = entry->trainer.state().steps;
    entry->used = options_.now();
    --entry->tasks;
    reply();
  });
  return {};
}

Status Trainers::Remove(std::string_view caller, const std::string& id) {
  std::unique_ptr<Entry> removed;  // It goes after the lock does.
  const std::scoped_lock lock(mutex_);
  RONDO_TRY(Find(caller, id));
  removed = std::move(entries_.extract(id).mapped());
  return {};
}

std::vector<Error> Trainers::Stop() {
  if (!options_.write_checkpoint) return {};
  std::vector<Error> errors;
  std::mutex turn;  // Each needs a copy of its weights, and the host may have room for just one.
  std::unique_lock lock(mutex_);
  stopped_ = true;
  std::latch left(std::ssize(entries_));
  for (const std::unique_ptr<Entry>& entry : entries_ | std::views::values) {
    entry->thread.Post([&, own = entry.get()] {
      std::unique_lock saving(turn);
      if (const Status saved = Save(*own, kStopped); !saved) {
        errors.push_back({saved.error().code, Format("{} leaves no checkpoint: {}", own->Describe(),
                                                     saved.error().message)});
      }
      saving.unlock();
      left.count_down();
    });
  }
  lock.unlock();
  left.wait();
  return errors;
}

std::vector<Trainers::Summary> Trainers::List(std::string_view caller) const {
  std::vector<Summary> own;
  const std::scoped_lock lock(mutex_);
  for (const std::unique_ptr<Entry>& entry : entries_ | std::views::values) {
    if (entry->caller == caller) own.push_back(entry->Summarize());
  }
  return own;
}

int64_t Trainers::size() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_);
}

}  // namespace rondo
