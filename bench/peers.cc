#include "bench/peers.h"

#include <algorithm>
#include <utility>

#include "base/format.h"

namespace rondo::bench {
namespace {

using cudnn::Algorithm;
using cudnn::Rnn;

// Each with the ending of its name.
std::vector<std::pair<Rnn::Options, std::string_view>> Arithmetics(DType type) {
  if (type == DType::kI8) type = DType::kF16;  // cuDNN's recurrences have no int8.
  const Rnn::Options plain{.type = type, .tensor_cores = type != DType::kF32};
  if (type == DType::kF32) return {{plain, ""}, {{.type = type, .tensor_cores = true}, "+tf32"}};
  if (type == DType::kBF16) return {{plain, ""}};
  return {{plain, ""}, {{.type = type, .accumulator = type, .tensor_cores = true}, "+f16_sums"}};
}

}  // namespace

Result<testing::Results> Peer::Download() const {
  cuda::Context& context = rnn->context();
  testing::Results results{{"y", context.DownloadFloats(trial.y())}};
  if (trial.plan().pass == Pass::kBackward) {
    results["dx"] = context.DownloadFloats(trial.dx());
    RONDO_TRY(rnn->VisitParts(
        trial.dweights(), [&](int64_t index, Weight weight, int64_t /*first*/, const Matrix& part) {
          std::ranges::copy(context.DownloadFloats(part),
                            std::back_inserter(results[testing::GradientName(index, weight)]));
        }));
  }
  RONDO_TRY(context.Finish());
  return results;
}

std::vector<Peer> MakePeers(cuda::Context& context, const cudnn::Handle& handle,
                            const testing::Problem& problem, const testing::Runner& runner,
                            Pass pass, bool with_states) {
  const Packing packing = problem.MakePacking();
  const std::vector<int32_t> lengths =
      packing.Windows(packing.steps(), packing.tokens())[0].Lengths();
  std::vector<Peer> peers;
  for (auto [options, ending] : Arithmetics(problem.spec.precision)) {
    for (const Algorithm algorithm : {Algorithm::kStandard, Algorithm::kPersistStatic,
                                      Algorithm::kSmallHidden, Algorithm::kPersistDynamic}) {
      options.algorithm = algorithm;
      options.batch = packing.batch();
      Result<Rnn> made = Rnn::Create(context, handle, problem.spec, problem.weights, options);
      if (!made) continue;
      auto rnn = std::make_unique<Rnn>(*std::move(made));
      Result<cudnn::Trial> trial =
          cudnn::Trial::Create(*rnn, lengths, pass, runner.x(), runner.dy(), with_states);
      if (!trial) continue;
      peers.emplace_back(Format("cudnn_{}{}", Name(algorithm), ending), std::move(rnn),
                         *std::move(trial));
    }
  }
  return peers;
}

}  // namespace rondo::bench
