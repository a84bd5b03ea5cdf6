#include "kernels/cuda/launcher.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "kernels/cuda/configuration.h"

namespace rondo::cuda {
namespace {

constexpr size_t kMaxCachedPlans = 4096;

}  // namespace

Result<Capacity> Launcher::Measure(const cudaDeviceProp& properties, const Options& options) {
  Capacity capacity{std::min(properties.multiProcessorCount, options.max_multiprocessors),
                    static_cast<int>(properties.sharedMemPerBlockOptin),
                    properties.major == 9 && options.kernels != Kernels::kPortable};
  std::vector<const void*> kernels;
  for (const DType precision : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      kernels.push_back(PersistentKernel({.precision = precision, .pass = pass}));
      RONDO_TRY(RONDO_CUDA(cudaFuncSetAttribute, kernels.back(),
                           cudaFuncAttributeMaxDynamicSharedMemorySize, capacity.shared_bytes));
    }
  }
  if (!capacity.hopper) return capacity;

  for (const DType precision : {DType::kF16, DType::kBF16}) {
    for (const Cell cell : {Cell::kLstm, Cell::kGru})
      kernels.push_back(SingleKernel({cell, precision}));
  }
  for (const void* kernel : kernels) {
    RONDO_TRY(RONDO_CUDA(cudaFuncSetAttribute, kernel,
                         cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  for (int blocks = 2; blocks <= kMaxClusterBlocks; ++blocks) {
    const Configuration launch({dim3(blocks), kBlockThreads, capacity.shared_bytes, blocks},
                               nullptr);
    int resident = 0;  // A part of a GPU refuses the largest clusters.
    if (!RONDO_CUDA(cudaOccupancyMaxActiveClusters, &resident, kernels[0], launch.get())) break;
    capacity.clusters[blocks] = std::min(resident, capacity.multiprocessors / blocks);
  }
  return capacity;
}

Plan Launcher::PlanFor(Workload work) {
  work.steps = static_cast<int64_t>(std::bit_ceil<uint64_t>(work.steps));
  const auto [cell, precision, pass, padded] = work.problem;
  if (plans_.size() == kMaxCachedPlans) plans_.clear();
  std::vector<Plan>& ranked =
      plans_[{cell, precision, pass, padded, work.batch, work.steps, work.directions, work.inputs}];
  if (ranked.empty()) ranked = RankPlans(work, capacity_);
  return ranked[choose_ ? choose_(pass, ranked) : 0];
}

Launch::Launch(Launcher& launcher, const Problem& problem, const LayerSpec& spec,
               const Window& window, int directions)
    : context_(launcher.context()),
      window_(window),
      plan_(launcher.PlanFor({problem, window.batch(), window.steps(), directions,
                              static_cast<int>(spec.input_size)})),
      recurrence_{problem, static_cast<int>(spec.hidden_size), static_cast<int>(window.batch()),
                  static_cast<int>(window.steps())} {
  if (std::holds_alternative<Stepwise>(plan_.way)) {
    sums_ = context_.Allocate(DType::kF32, {window.batch(), problem.filled_rows()});
    operand_ = context_.Allocate(problem.operand_type(), {window.batch(), problem.depth()});
    states_ = context_.Allocate(DType::kF32, {window.batch(), int64_t{4} * problem.padded});
    return;
  }
  if (window.ragged()) offsets_ = context_.Upload(window.offsets());
  if (const auto* tiling = std::get_if<Tiling>(&plan_.way))
    tiled_.emplace(context_, *tiling, recurrence_, window);
  const auto* persistent = std::get_if<Persistent>(&plan_.way);
  if (persistent != nullptr && persistent->geometry.exchange == Exchange::kGrid) {
    mailbox_ =
        context_.AllocateBytes(MailboxBytes(persistent->geometry) * persistent->teams * directions +
                               int64_t{kWidestPoll} * kPacketBytes);
  }
}

void Launch::Add(Direction memory, const Factors& factors) {
  if (tiled_) return tiled_->Add(memory, factors);
  const bool plain = factors.fragments.empty() || std::holds_alternative<Single>(plan_.way);
  memory.weights = plain ? factors.recurrent.data : factors.fragments.data;
  factors_[recurrence_.direction_count] = factors;
  recurrence_.directions[recurrence_.direction_count++] = memory;
}

void Launch::Run(GraphCache& graphs, std::vector<const void*> addresses,
                 const std::function<void()>& before, const std::function<void()>& after) {
  if (!context_.ok()) return;
  const auto work = [&] {
    before();
    if (context_.ok()) RunRecurrence();
    after();
  };
  if (window_.ragged()) return work();  // Such shapes seldom recur.
  addresses.insert(addresses.end(), {mailbox_.data, sums_.data, operand_.data, states_.data});
  if (tiled_) tiled_->ListAddresses(addresses);
  graphs.Run(context_, {std::move(addresses), {recurrence_.batch, recurrence_.steps, plan_.rank}},
             work);
}

void Launch::RunRecurrence() {
  if (tiled_) {
    tiled_->Run(offsets_.row<int32_t>());
  } else if (const auto* persistent = std::get_if<Persistent>(&plan_.way)) {
    RunPersistent(*persistent);
  } else if (std::holds_alternative<Solo>(plan_.way)) {
    const SoloArguments arguments{recurrence_, offsets_.row<int32_t>()};
    context_.Record(RONDO_CUDA(LaunchSolo, arguments, context_.stream()));
  } else if (const auto* single = std::get_if<Single>(&plan_.way)) {
    RunSingle(*single);
  } else {
    for (int at = 0; at < recurrence_.direction_count; ++at) RunStepwise(at);
  }
}

void Launch::RunPersistent(const Persistent& plan) {
  const Geometry& at = plan.geometry;
  const Configuration launch({.grid = dim3(plan.teams * at.blocks, recurrence_.direction_count),
                              .threads = kBlockThreads,
                              .shared_bytes = SharedLayout(at).end,
                              .cluster_blocks = at.exchange == Exchange::kCluster ? at.blocks : 1,
                              .cooperative = at.exchange == Exchange::kGrid},
                             context_.stream());
  PersistentArguments arguments{recurrence_, at, offsets_.row<int32_t>(), 0, mailbox_.data};
  for (; arguments.first_rank < recurrence_.batch && context_.ok();
       arguments.first_rank += plan.teams * at.sequences()) {
    if (!mailbox_.empty()) {
      context_.Record(
          RONDO_CUDA(cudaMemsetAsync, mailbox_.data, 0xff, mailbox_.bytes(), context_.stream()));
    }
    if (!context_.ok()) return;
    context_.Record(launch.Launch(PersistentKernel(recurrence_.problem), &arguments));
  }
}

void Launch::RunSingle(const Single& plan) {
  SingleArguments arguments{recurrence_, plan.units, static_cast<int>(factors_[0].x.columns)};
  for (const auto [from, to] : std::views::zip(factors_, arguments.directions))
    to = {from.x.data, from.x.stride, from.input.data};
  const int blocks = Ceil(recurrence_.problem.padded, plan.units);
  const Configuration launch(
      {.grid = dim3(blocks, Ceil(recurrence_.batch, kSingleSequences), recurrence_.direction_count),
       .threads = kSingleThreads,
       .cluster_blocks = blocks},
      context_.stream());
  context_.Record(launch.Launch(SingleKernel(recurrence_.problem), &arguments));
}

void Launch::RunStepwise(int direction) {
  const Problem& problem = recurrence_.problem;
  const bool forward = problem.pass == Pass::kForward;
  TurnArguments arguments{.recurrence = recurrence_,
                          .sums = sums_.row(),
                          .operand = operand_.data,
                          .states = states_.row<float4>()};
  arguments.recurrence.directions[0] = recurrence_.directions[direction];
  for (int turn = forward ? -1 : 0; turn < problem.turns(recurrence_.steps) && context_.ok();
       ++turn) {
    const int step = StepOfTurn(problem.pass, problem.phases(), turn, recurrence_.steps);
    const int running = step < 0 ? 0 : static_cast<int>(window_.batch(step));
    // Backward, a sequence has no operand until it has taken a turn.
    arguments.summed = forward ? running : arguments.running;
    arguments.turn = turn;
    arguments.first_token = step < 0 ? 0 : static_cast<int>(window_.offset(step));
    arguments.running = running;
    context_.Multiply(operand_.Rows(0, arguments.summed), factors_[direction].recurrent,
                      sums_.Rows(0, arguments.summed), {.transpose_b = true});
    context_.Record(RONDO_CUDA(LaunchTurn, arguments, context_.stream()));
  }
}

}  // namespace rondo::cuda
