#include "engine/execution.h"

#include <algorithm>
#include <bit>

#include "graph/ports.h"
#include "kernels/turn.h"

namespace rondo::engine {
namespace {

using std::ranges::elements_of;

constexpr int64_t kPieceBytes = 1 << 20;
// A GPU runs behind its thread, which waits for it this often to see whether the turn is over.
constexpr int64_t kStepsInFlight = 8;

// Eight sizes to each doubling, so that batches of nearly one size replay one CUDA graph.
int64_t RoundedUp(int64_t rows) {
  const auto grain = std::max<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(rows) / 8), 1);
  return (rows + grain - 1) / grain * grain;
}

int64_t WordsOf(const graph::Schedule::Tensor& tensor) {
  return tensor.size * SizeOf(tensor.type) / 4;
}

int64_t PieceRows(const Matrix& all) {
  return std::max<int64_t>(kPieceBytes / (4 * all.columns), 1);
}

}  // namespace

Packing Execution::PackingOf(std::span<const Sequence> sequences) {
  std::vector<int64_t> lengths;
  lengths.reserve(sequences.size());
  for (const Sequence& sequence : sequences) lengths.push_back(sequence.row->steps);
  return Packing(lengths);
}

Execution::Execution(Backend& backend, const Compiled& compiled, Stages& stages, StateTable& table,
                     std::span<Sequence> sequences, int32_t idle_row)
    : backend_(backend),
      compiled_(compiled),
      stages_(stages),
      schedule_(stages.schedule()),
      table_(table),
      sequences_(sequences),
      idle_row_(idle_row),
      packing_(PackingOf(sequences)),
      padded_(!compiled.on_host && packing_.steps() == 1 && schedule_.stages.size() == 1
                  ? RoundedUp(packing_.batch())
                  : packing_.batch()),
      buffers_(schedule_.tensors.size()),
      tensors_(schedule_.tensors.size()) {}

Resumable Execution::Run() {
  Begin();
  int64_t step = 0;
  for (const Window& window : packing_.Windows(packing_.steps(), schedule_.window_tokens)) {
    if (step > 0) co_yield {};
    Allocate(window);
    co_yield elements_of(Upload(window, step));
    co_yield elements_of(Compute(window, step));
    co_yield elements_of(Download(window, step));
    if (!backend_.ok()) co_return;
    step += window.steps();
  }
  End();
}

Resumable Execution::Time(int64_t calls, std::vector<KernelReport>* reports, double& seconds) {
  Begin();
  reports_ = reports;
  int64_t step = 0;
  for (const Window& window : packing_.Windows(packing_.steps(), schedule_.window_tokens)) {
    Allocate(window);
    co_yield elements_of(Upload(window, step));
    backend_.Wait();
    co_yield elements_of(Timed(backend_, Repeat(window, calls), seconds));
    step += window.steps();
  }
}

Resumable Execution::Repeat(const Window& window, int64_t calls) {
  for (int64_t call = 0; call < calls; ++call)
    co_yield elements_of(Compute(window, call * window.steps()));
}

void Execution::Begin() {
  if (compiled_.states.empty()) return;
  const Staged rows = backend_.Stage(DType::kI32, {3, padded_});
  for (int64_t at = 0; at < padded_; ++at) {
    const Sequence own =
        at < packing_.batch() ? sequences_[at] : Sequence{nullptr, 0, {idle_row_, idle_row_}};
    rows.row<int32_t>(0)[at] = own.first;
    for (const int bank : {0, 1}) rows.row<int32_t>(1 + bank)[at] = own.banks[bank];
  }
  state_rows_ = backend_.Upload(rows.data, DType::kI32, {3, padded_});
  if (!schedule_.opening) return;
  for (size_t id = 0; id < buffers_.size(); ++id) {
    const graph::Schedule::Tensor& tensor = schedule_.tensors[id];
    if (tensor.carried) buffers_[id] = backend_.Allocate(DType::kF32, {padded_, WordsOf(tensor)});
  }
  stages_.Open(ArgumentsAt(0, padded_, 0));
}

void Execution::End() {
  stages_.Close(ArgumentsAt(0, padded_, 0));
  for (Sequence& sequence : sequences_) {
    sequence.last = sequence.banks[schedule_.closing ? 0 : (sequence.row->steps - 1) % 2];
  }
}

void Execution::Allocate(const Window& window) {
  const int64_t tokens = std::max(window.tokens(), packing_.steps() == 1 ? padded_ : 0);
  for (int32_t id = 0; id < std::ssize(buffers_); ++id) {
    const graph::Schedule::Tensor& tensor = schedule_.tensors[id];
    if (tensor.carried || tokens <= buffers_[id].rows ||
        std::ranges::contains(compiled_.states, id) ||
        std::ranges::contains(compiled_.next_states, id)) {
      continue;
    }
    buffers_[id] = {};
    buffers_[id] = backend_.Allocate(DType::kF32, {tokens, WordsOf(tensor)});
  }
  if (!compiled_.faults.empty()) faults_ = backend_.Zeros({tokens, 1});
}

StageArguments Execution::ArgumentsAt(int64_t first, int64_t tokens, int64_t step) {
  for (size_t id = 0; id < buffers_.size(); ++id) {
    const Matrix& all = buffers_[id];
    tensors_[id] = {all.Rows(schedule_.tensors[id].carried ? 0 : first, tokens).data, all.stride};
  }
  for (size_t index = 0; index < compiled_.states.size() && backend_.ok(); ++index) {
    const Matrix state = table_.tensor(index);
    tensors_[compiled_.states[index]] = {state.data, state.stride,
                                         state_rows_.row<int32_t>(step == 0 ? 0 : 2 - step % 2)};
    tensors_[compiled_.next_states[index]] = {state.data, state.stride,
                                              state_rows_.row<int32_t>(1 + step % 2)};
  }
  return {tokens,
          nullptr,
          tensors_,
          static_cast<int32_t*>(faults_.Rows(first, tokens).data),
          packing_.steps() == 1,
          reports_};
}

Resumable Execution::Compute(const Window& window, int64_t first_step) {
  const bool at_once = compiled_.states.empty() || schedule_.opening;
  for (int64_t step = 0; step < (at_once ? 1 : window.steps()) && backend_.ok(); ++step) {
    if (step > 0 && step % kStepsInFlight == 0 && Turn::IsLimited()) backend_.Wait();
    if (step > 0 && Turn::IsOver()) co_yield {};
    const int64_t tokens = packing_.steps() == 1 ? padded_
                           : at_once             ? window.tokens()
                                                 : window.batch(step);
    StageArguments arguments = ArgumentsAt(window.offset(step), tokens, first_step + step);
    arguments.window = &window;
    for (const Pause pause : stages_.Run(arguments)) {
      co_yield pause;
      ArgumentsAt(window.offset(step), tokens, first_step + step);  // The table may have moved.
    }
  }
}

void Execution::ForTokens(const Window& window, int64_t first_step, const Matrix& piece,
                          int64_t first_token, const auto& visit) const {
  const std::span offsets = window.offsets();
  int64_t step = std::ranges::upper_bound(offsets, offsets[0] + first_token) - offsets.begin() - 1;
  for (int64_t token = first_token; token < first_token + piece.rows; ++token) {
    if (token == window.offset(step + 1)) ++step;
    visit(*sequences_[token - window.offset(step)].row, first_step + step,
          piece.row(token - first_token));
  }
}

Resumable Execution::Upload(const Window& window, int64_t first_step) {
  for (size_t port = 0; port < compiled_.inputs.size(); ++port) {
    const graph::Schedule::Tensor& tensor = schedule_.tensors[compiled_.inputs[port]];
    const Matrix all = buffers_[compiled_.inputs[port]].Rows(0, window.tokens());
    const auto read = [&](const Row& row, int64_t step, float* to) {
      const Steps<const char>& from = row.inputs[port];
      graph::ReadPort(from.data + step * from.stride, from.type, to, tensor.type, tensor.size);
    };
    for (int64_t first = 0; !all.empty() && first < all.rows && backend_.ok();
         first += PieceRows(all)) {
      if (first > 0 && Turn::IsOver()) co_yield {};
      const Matrix to = all.Rows(first, std::min(PieceRows(all), all.rows - first));
      const Staged piece =
          compiled_.on_host ? Staged{to} : backend_.Stage(to.type, {to.rows, to.columns});
      ForTokens(window, first_step, piece, first, read);
      if (!compiled_.on_host) backend_.Upload(piece.data, to);
    }
  }
}

void Execution::Download(const Window& window, int64_t first_step, const Matrix& all, int64_t first,
                         const auto& visit) {
  const Matrix part = all.Rows(first, std::min(PieceRows(all), window.tokens() - first));
  const Staged piece =
      compiled_.on_host ? Staged{part} : backend_.Stage(part.type, {part.rows, part.columns});
  if (!compiled_.on_host) backend_.Download(part, piece.data);
  if (backend_.ok()) ForTokens(window, first_step, piece, first, visit);
}

Resumable Execution::Download(const Window& window, int64_t first_step) {
  for (size_t port = 0; port < compiled_.outputs.size(); ++port) {
    const graph::Schedule::Tensor& tensor = schedule_.tensors[compiled_.outputs[port]];
    const Matrix all = buffers_[compiled_.outputs[port]];
    const auto write = [&](const Row& row, int64_t step, const float* from) {
      const Steps<char>& to = row.outputs[port];
      if (to.data == nullptr) return;
      graph::WritePort(from, tensor.type, to.data + step * to.stride, to.type, tensor.size);
    };
    for (int64_t first = 0; !all.empty() && first < window.tokens() && backend_.ok();
         first += PieceRows(all)) {
      if (first > 0 && Turn::IsOver()) co_yield {};
      Download(window, first_step, all, first, write);
    }
  }
  const auto note = [&](Row& row, int64_t /*step*/, const float* from) {
    const auto fault = std::bit_cast<int32_t>(*from);
    if (fault != 0 && row.status) row.status = std::unexpected(compiled_.faults[fault - 1]);
  };
  for (int64_t first = 0; !faults_.empty() && first < window.tokens() && backend_.ok();
       first += PieceRows(faults_)) {
    Download(window, first_step, faults_, first, note);
  }
}

}  // namespace rondo::engine
