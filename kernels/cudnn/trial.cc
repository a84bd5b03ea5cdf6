#include "kernels/cudnn/trial.h"

#include <algorithm>

namespace rondo::cudnn {

Result<Trial> Trial::Create(const Rnn& rnn, std::span<const int32_t> lengths, Pass pass,
                            const Matrix& x, const Matrix& dy, bool with_states) {
  cuda::Context& context = rnn.context();
  const DType type = rnn.options().type;
  Trial trial;
  trial.context_ = &context;
  RONDO_ASSIGN(trial.plan_, rnn.MakePlan(lengths, pass));
  trial.x_ = context.CopyOf(x, type);
  trial.y_ = context.Allocate(type, {x.rows, rnn.spec().output_size()});
  trial.workspace_ = context.AllocateBytes(trial.plan_.workspace_bytes);
  if (pass == Pass::kBackward) {
    trial.dy_ = context.CopyOf(dy, type);
    trial.dx_ = context.Allocate(type, {x.rows, x.columns});
    trial.dweights_ = context.Allocate(type, {1, rnn.weights().columns});
    trial.reserve_ = context.AllocateBytes(trial.plan_.reserve_bytes);
  }
  const int64_t widest = std::max(rnn.spec().h_size(), rnn.spec().c_size());
  if (with_states)
    trial.states_ = context.Zeros({4, rnn.spec().count() * std::ssize(lengths) * widest});
  const auto state = [&](int nth) { return with_states ? trial.states_.row(nth) : nullptr; };
  RONDO_TRY(context.Finish());
  const Rnn::Addresses at{.x = trial.x_.data,
                          .y = trial.y_.data,
                          .h0 = state(0),
                          .c0 = state(1),
                          .hn = state(2),
                          .cn = state(3),
                          .workspace = trial.workspace_.data,
                          .reserve = trial.reserve_.data,
                          .dx = trial.dx_.data,
                          .dy = trial.dy_.data,
                          .dweights = trial.dweights_.data};
  const auto work = [&]() -> Status {
    RONDO_TRY(rnn.Forward(trial.plan_, at));
    return pass == Pass::kBackward ? rnn.Backward(trial.plan_, at) : Status();
  };
  RONDO_TRY(work());  // cuDNN loads its kernels on first use, which a graph cannot record.
  RONDO_ASSIGN(trial.graph_, cuda::CudaGraph::Capture(context.stream(), work));
  trial.Run();
  RONDO_TRY(context.Finish());
  return trial;
}

void Trial::Run() const { context_->Record(graph_.Launch(context_->stream())); }

}  // namespace rondo::cudnn
