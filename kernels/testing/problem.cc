#include "kernels/testing/problem.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <random>
#include <ranges>

#include "base/format.h"
#include "kernels/accuracy.h"

namespace rondo::testing {
namespace {

using reference::Inputs;
using reference::Outputs;
using reference::Steps;
using std::views::enumerate;

// `place` gives the packed row of a row's nth values.
template <typename Sequence>
std::vector<float> Pack(const Problem& problem, const std::vector<Sequence>& sequences,
                        Steps Sequence::* field, const auto& place) {
  size_t size = 0;
  for (const int64_t sequence : problem.rows) {
    for (const auto& values : sequences[sequence].*field) size += values.size();
  }
  std::vector<float> packed(size);
  const Packing packing = problem.MakePacking();
  for (const auto [row, sequence] : enumerate(problem.rows)) {
    for (const auto& [nth, values] : enumerate(sequences[sequence].*field)) {
      std::ranges::copy(values, packed.begin() + place(packing, row, nth) * std::ssize(values));
    }
  }
  return packed;
}

int64_t TokenRow(const Packing& packing, int64_t row, int64_t step) {
  return packing.token(row, step);
}

int64_t StateRow(const Packing& packing, int64_t row, int64_t index) {
  return index * packing.batch() + packing.rank(row);
}

}  // namespace

std::string GradientName(int64_t index, Weight weight) {
  return Format("d{}_{}", Name(weight), index);
}

StackWeights RandomWeights(const StackSpec& spec, uint32_t seed) {
  std::mt19937 random(seed);
  const float bound = 1 / std::sqrt(static_cast<float>(spec.hidden_size));
  std::uniform_real_distribution<float> draw(-bound, bound);
  StackWeights weights(spec.count());
  for (auto [index, layer] : enumerate(weights)) {
    for (const Weight weight : kWeights) {
      layer[weight].resize(spec.at(index).extent(weight).size());
      std::ranges::generate(layer[weight], [&] { return draw(random); });
    }
  }
  return weights;
}

Problem Problem::Random(const StackSpec& spec, std::span<const int64_t> lengths) {
  std::mt19937 random(2);
  const auto draw = [&](int64_t count, int64_t width) {
    Steps steps(count, reference::Values(width));
    std::ranges::generate(steps | std::views::join,
                          [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
    return steps;
  };
  Problem problem{spec, RandomWeights(spec)};
  for (const auto [row, length] : enumerate(lengths)) {
    problem.rows.push_back(row);
    problem.sequences.push_back(
        {draw(length, spec.input_size), draw(spec.count(), spec.h_size()),
         draw(spec.count(), spec.c_size()), draw(length, spec.output_size()),
         draw(spec.count(), spec.h_size()), draw(spec.count(), spec.c_size())});
  }
  return problem;
}

Packing Problem::MakePacking() const {
  std::vector<int64_t> lengths(rows.size());
  std::ranges::transform(rows, lengths.begin(), [&](int64_t at) { return sequences[at].x.size(); });
  return Packing(lengths);
}

std::vector<float> Problem::PackTokens(Field field) const {
  return Pack(*this, sequences, field, TokenRow);
}

std::vector<float> Problem::PackStates(Field field) const {
  return Pack(*this, sequences, field, StateRow);
}

std::vector<Outputs> Problem::Solve(Pass pass,
                                    std::span<const std::vector<float>> layer_outputs) const {
  const Packing packing = MakePacking();
  const auto solve = [&](int64_t sequence) {
    if (pass == Pass::kForward) return reference::Forward(spec, weights, sequences[sequence]);
    const int64_t row = std::ranges::find(rows, sequence) - rows.begin();
    std::vector<Steps> relu_outputs(row < packing.batch() ? layer_outputs.size() : 0);
    for (auto [steps, packed] : std::views::zip(relu_outputs, layer_outputs)) {
      for (int64_t t = 0; t < packing.length(row); ++t) {
        const float* first = &packed[packing.token(row, t) * spec.output_size()];
        steps.emplace_back(first, first + spec.output_size());
      }
    }
    return reference::Backward(spec, weights, sequences[sequence], relu_outputs);
  };
  std::vector<std::future<Outputs>> pending(sequences.size());
  for (auto [sequence, future] : enumerate(pending)) future = std::async(solve, sequence);
  std::vector<Outputs> solved(sequences.size());
  std::ranges::transform(pending, solved.begin(), &std::future<Outputs>::get);
  return solved;
}

Results Problem::Assemble(Pass pass, const std::vector<Outputs>& solved) const {
  Results results{{"y", Pack(*this, solved, &Outputs::y, TokenRow)},
                  {"hn", Pack(*this, solved, &Outputs::hn, StateRow)},
                  {"cn", Pack(*this, solved, &Outputs::cn, StateRow)}};
  if (pass == Pass::kForward) return results;
  results["dx"] = Pack(*this, solved, &Outputs::dx, TokenRow);
  results["dh0"] = Pack(*this, solved, &Outputs::dh0, StateRow);
  results["dc0"] = Pack(*this, solved, &Outputs::dc0, StateRow);
  for (int64_t index = 0; index < spec.count(); ++index) {
    for (const Weight weight : kWeights) {
      reference::Values sum(weights[index][weight].size());
      for (const auto& [sequence, outputs] : enumerate(solved)) {
        const auto repeats = static_cast<double>(std::ranges::count(rows, sequence));
        for (size_t i = 0; i < sum.size(); ++i)
          sum[i] += repeats * outputs.gradients[index][weight][i];
      }
      results[GradientName(index, weight)].assign(sum.begin(), sum.end());
    }
  }
  return results;
}

std::string Misses(const Results& got, const Results& want, DType precision) {
  std::string misses;
  for (const auto& [name, values] : got) {
    const Bounds bounds = BoundsOf(precision);
    // As spans, or the linker may take a test's unoptimised copy of the function.
    const double error = RelativeError(std::span(values), std::span(want.at(name)));
    if (error > (name.starts_with('d') ? bounds.gradients : bounds.outputs)) {
      misses += Format("{}{} {:.1e}", misses.empty() ? "" : "; ", name, error);
    }
  }
  return misses;
}

}  // namespace rondo::testing
