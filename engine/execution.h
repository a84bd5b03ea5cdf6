// One run of some rows through a schedule, window by window.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/stages.h"

namespace rondo::engine {

// A row, and the rows of the state table that its state goes through.
struct Sequence {
  Row* row = nullptr;
  int32_t first = 0;
  std::array<int32_t, 2> banks{};  // Steps write these in turn.
  int32_t last = 0;                // Which of the three holds the state so far.
};

// The sequences have steps, come by falling length, and are no more than a window's tokens. All
// arguments outlive it.
class Execution {
 public:
  // `idle_row` is a row of the table that may be overwritten.
  Execution(Backend& backend, const Compiled& compiled, Stages& stages, StateTable& table,
            std::span<Sequence> sequences, int32_t idle_row);

  Resumable Run();
  // Runs each window `calls` times with no transfers in between, and adds the seconds.
  Resumable Time(int64_t calls, std::vector<KernelReport>* reports, double& seconds);

 private:
  static Packing PackingOf(std::span<const Sequence> sequences);

  void Begin();
  void Allocate(const Window& window);
  // Calls visit(row, step, the token's words) for each token, a piece at a time.
  void ForTokens(const Window& window, int64_t first_step, const Matrix& piece, int64_t first_token,
                 const auto& visit) const;
  Resumable Upload(const Window& window, int64_t first_step);
  Resumable Download(const Window& window, int64_t first_step);
  // The piece that begins at the token `first`.
  void Download(const Window& window, int64_t first_step, const Matrix& all, int64_t first,
                const auto& visit);
  Resumable Compute(const Window& window, int64_t first_step);
  Resumable Repeat(const Window& window, int64_t calls);
  void End();
  // For the tokens from `first` on, at a step that reads and writes those states.
  StageArguments ArgumentsAt(int64_t first, int64_t tokens, int64_t step);

  Backend& backend_;
  const Compiled& compiled_;
  Stages& stages_;
  const CompiledSchedule& schedule_;
  StateTable& table_;
  std::span<Sequence> sequences_;
  int32_t idle_row_;
  Packing packing_;
  int64_t padded_;               // The sequences, and any idle ones that round their number up.
  Buffer state_rows_;            // The first rows, and then each bank's.
  std::vector<Buffer> buffers_;  // By tensor.
  Buffer faults_;
  std::vector<PortMemory> tensors_;
  std::vector<KernelReport>* reports_ = nullptr;
};

}  // namespace rondo::engine
