// The trial of one sequence's step, with nothing else going on.
#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <vector>

#include "bench/serve/trials.h"

namespace rondo::bench {
namespace {

constexpr size_t kRounds = 50, kCallsInRound = 100;

struct Timed {
  std::string_view figure;
  std::function<Status()> call;
  std::vector<double> micros;
};

void Ignore(const auto& /*reply*/) {}

}  // namespace

Status Trials::LoneStep() {
  RONDO_ASSIGN(const auto server, StartServer(kSharedLoad));
  RONDO_ASSIGN(const auto echo, StartServer({.route = Route::kEcho}));
  RONDO_ASSIGN(const Tensor x, load::RandomTensor({1, settings_.Small().inputs}, type_));
  const Client echo_client(echo->address(), {.shared_memory = false});
  Stream plain = Client(server->address(), {.shared_memory = false}).OpenStream(kModel);
  Stream shared = Client(server->address()).OpenStream(kModel);
  Stream echoed = echo_client.OpenStream(kModel);
  for (Stream* stream : {&plain, &shared, &echoed}) RONDO_TRY(stream->Open(0));

  const auto step = [&](Stream& stream) {
    return [&] { return stream.Feed(0, x.view()).transform(Ignore<Tensor>); };
  };
  const auto forward = [&] {
    return echo_client.Forward(kModel, {x.view()}).transform(Ignore<ForwardReply>);
  };
  std::array<Timed, 4> all = {{{"step_us", step(plain)},
                               {"stream_echo_us", step(echoed)},
                               {"unary_echo_us", forward},
                               {"shared_step_us", step(shared)}}};
  for (size_t turn = 0; turn < all.size() * kRounds * kCallsInRound; ++turn) {
    Timed& timed = all[turn / kCallsInRound % all.size()];
    const auto began = std::chrono::steady_clock::now();
    RONDO_TRY(timed.call());
    const load::Seconds taken = std::chrono::steady_clock::now() - began;
    timed.micros.push_back(taken.count() * 1e6);
  }
  for (Timed& timed : all) {
    if (&timed == &all.back()) RONDO_TRY(CheckShared(shared.uses_shared_memory() ? 1 : 0, 1));
    std::ranges::sort(timed.micros);
    Record("step", 1, timed.figure, timed.micros[timed.micros.size() / 2]);
  }
  return {};
}

}  // namespace rondo::bench
