#include "server/loader/onnx/state_guess.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <queue>
#include <ranges>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/format.h"
#include "base/text.h"
#include "server/loader/config.h"
#include "server/loader/onnx/file.h"

namespace rondo::onnx {
namespace {

// A state's next value has its type and shape, and is nearer to it than to any other input. These
// are the lengths of a way through a node that moves values, that computes, and that crosses from
// one of a recurrent node's tensors to another.
constexpr int64_t kMoving = 1, kComputing = 1000, kCrossing = 10 * kComputing;
constexpr int64_t kUnreached = int64_t{1} << 60;
constexpr size_t kMaxPorts = 256;

bool OnlyMoves(const Node& node) {
  constexpr std::array<std::string_view, 19> kMovers = {
      "Cast",    "Concat", "Expand",    "Flatten",    "Gather",   "Identity", "Pad",
      "Reshape", "Slice",  "ScatterND", "SequenceAt", "Split",    "Squeeze",  "SplitToSequence",
      "If",      "Loop",   "Scan",      "Transpose",  "Unsqueeze"};
  return std::ranges::contains(kMovers, node.op_type());
}

// Which values are computed from which, through subgraphs too.
class Dependencies {
 public:
  explicit Dependencies(const Graph& graph) { Add(graph); }

  // From that value to every other, by their numbers.
  std::vector<int64_t> DistancesFrom(size_t start) const {
    using Visit = std::pair<int64_t, size_t>;
    std::vector<int64_t> distances(edges_.size(), kUnreached);
    std::priority_queue<Visit, std::vector<Visit>, std::greater<>> queue;
    for (queue.emplace(0, start); !queue.empty();) {
      const auto [distance, at] = queue.top();
      queue.pop();
      if (distances[at] != kUnreached) continue;
      distances[at] = distance;
      for (const auto& [length, to] : edges_[at]) queue.emplace(distance + length, to);
    }
    return distances;
  }

  size_t NumberOf(const std::string& value) {
    const auto [at, added] = numbers_.try_emplace(value, edges_.size());
    if (added) edges_.emplace_back();
    return at->second;
  }

  // It stands for the first state of any recurrent node.
  static constexpr size_t kFirstState = 0;

 private:
  void Link(const std::string& from, size_t to, int64_t length) {
    if (from.empty()) return;
    const size_t number = NumberOf(from);
    edges_[number].emplace_back(length, to);
  }

  void Add(const Graph& graph) {
    for (const Node& node : graph.node()) {
      if (node.op_type() == "Shape" || node.op_type() == "Size") continue;
      bool has_body = false;
      for (const Attribute& attribute : node.attribute()) {
        if (attribute.has_g()) AddBody(node, attribute.g());
        has_body |= attribute.has_g();
      }
      if (!has_body) AddPlain(node);
    }
  }

  void AddPlain(const Node& node) {
    const size_t inside = edges_.size();
    edges_.emplace_back();
    const int64_t length = IsRecurrent(node) ? kCrossing : OnlyMoves(node) ? kMoving : kComputing;
    for (const std::string& input : node.input()) Link(input, inside, length);
    for (const std::string& output : node.output()) {
      const size_t number = NumberOf(output);
      edges_[inside].emplace_back(0, number);
    }
    // initial_h goes to Y_h, and initial_c to Y_c.
    for (int state = 1; state <= 2 && IsRecurrent(node) && state + 4 < node.input_size(); ++state) {
      Link(node.input(state + 4), kFirstState, 0);
      if (state < node.output_size())
        Link(node.input(state + 4), NumberOf(node.output(state)), kComputing);
    }
  }

  // A body's last inputs and outputs are its node's last, in If, Loop and Scan alike.
  void AddBody(const Node& node, const Graph& body) {
    using std::views::reverse;
    for (const auto& [outer, inner] :
         std::views::zip(node.input() | reverse, body.input() | reverse))
      Link(outer, NumberOf(inner.name()), kMoving);
    for (const auto& [outer, inner] :
         std::views::zip(node.output() | reverse, body.output() | reverse))
      Link(inner.name(), NumberOf(outer), kMoving);
    Add(body);
  }

  std::unordered_map<std::string, size_t> numbers_;
  std::vector<std::vector<std::pair<int64_t, size_t>>> edges_{1};  // Each a length and an end.
};

struct Pair {
  int64_t distance = 0;
  size_t input = 0, output = 0;
};

bool AreAlike(const Port& input, const Port& output) {
  const auto agree = [](int64_t a, int64_t b) { return a == b || a == kAnySize || b == kAnySize; };
  return input.type == output.type && std::ranges::equal(input.shape, output.shape, agree);
}

class Guesser {
 public:
  Guesser(const Graph& graph, const Signature& signature) : signature_(signature) {
    Dependencies dependencies(graph);
    std::vector<size_t> outputs;
    outputs.reserve(signature.outputs.size());
    for (const Port& output : signature.outputs)
      outputs.push_back(dependencies.NumberOf(output.name));
    for (size_t input = 0; input < signature.inputs.size(); ++input) {
      const Port& port = signature.inputs[input];
      const auto distances = dependencies.DistancesFrom(dependencies.NumberOf(port.name));
      const bool is_first_state = distances[Dependencies::kFirstState] < kComputing;
      if (!signal_ && !is_first_state && !port.shape.empty()) signal_ = input;
      for (size_t output = 0; output < outputs.size(); ++output) {
        const int64_t distance = distances[outputs[output]];
        if (distance != kUnreached && AreAlike(port, signature.outputs[output]))
          candidates_.push_back({distance, input, output});
      }
    }
    // Where the structure leaves a tie, states tend to come last.
    std::ranges::sort(candidates_, {}, [](const Pair& at) {
      return std::tuple(at.distance, ~at.input, ~at.output);
    });
  }

  // A denoiser's result is like its signal, and near it too. So where the pairs would leave no
  // signal or no result, the first input that may be a signal stays out.
  std::vector<Pair> Guess() const {
    const std::vector<Pair> pairs = Match(std::nullopt);
    bool leaves_signal = false;
    for (size_t input = 0; input < signature_.inputs.size(); ++input) {
      leaves_signal |= !signature_.inputs[input].shape.empty() &&
                       !std::ranges::contains(pairs, input, &Pair::input);
    }
    const bool leaves_result = pairs.size() < signature_.outputs.size();
    return leaves_signal && leaves_result ? pairs : Match(signal_.value_or(0));
  }

 private:
  // The nearest first. Gives them in the order of their inputs.
  std::vector<Pair> Match(std::optional<size_t> without) const {
    std::vector<Pair> pairs;
    for (const Pair& pair : candidates_) {
      if (pair.input != without && !std::ranges::contains(pairs, pair.input, &Pair::input) &&
          !std::ranges::contains(pairs, pair.output, &Pair::output)) {
        pairs.push_back(pair);
      }
    }
    std::ranges::sort(pairs, {}, &Pair::input);
    return pairs;
  }

  const Signature& signature_;
  std::vector<Pair> candidates_;
  std::optional<size_t> signal_;
};

}  // namespace

std::string SuggestState(const Graph& graph, const Signature& signature, v1::ModelConfig config) {
  const std::vector<Port>& inputs = signature.inputs;
  if (!config.state().empty() || inputs.size() < 2 ||
      inputs.size() + signature.outputs.size() > kMaxPorts) {
    return {};
  }
  const std::vector<Pair> pairs = Guesser(graph, signature).Guess();
  if (pairs.empty()) return {};
  for (const Pair& pair : pairs) {
    v1::StateConfig& state = *config.add_state();
    state.set_input(inputs[pair.input].name);
    state.set_output(signature.outputs[pair.output].name);
    state.set_keep_output(pairs.size() == signature.outputs.size());
  }
  std::vector<std::string> scalars;
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (inputs[input].shape.empty() && !std::ranges::contains(pairs, input, &Pair::input))
      scalars.push_back(Quoted(inputs[input].name));
  }
  const bool open = !inputs[0].shape.empty() && inputs[0].shape.back() == kAnySize;
  return Format("to have its state held, check this guess and save it as the config{}{}: {}",
                scalars.empty() ? "" : Format(R"(, with "constants" for {})", Join(scalars)),
                open ? R"(, with any "frame" and "overlap" that it was trained for)" : "",
                ConfigText(config));
}

}  // namespace rondo::onnx
