#include "server/loader/pipeline/plan.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/text.h"

namespace rondo::pipeline {
namespace {

using Named = std::vector<std::pair<std::string, size_t>>;
using Kind = v1::StageConfig::KindCase;

// A shorter step would spend its time on getting started. Snapshots rely on this.
constexpr int64_t kLeastFrame = 64;
constexpr int64_t kMostFrame = 1 << 20, kMostValues = 1 << 23;

Stage BuiltIn(const v1::StageConfig& config, std::span<const Signal> in) {
  const size_t needed = config.has_multiply() ? 2 : 1;
  if (in.size() != needed)
    Reject(R"(it takes {}, and gets {}; name the stages in "takes")",
           needed == 1 ? "one value" : "two values", in.size());
  if (config.has_delay()) Reject(R"("delay" is for a model)");
  switch (config.kind_case()) {
    case Kind::kResample:
      return Resample(in[0], config.resample().rate());
    case Kind::kFrame:
      return Frame(in[0], config.frame());
    case Kind::kOverlapAdd:
      return OverlapAdd(in[0]);
    case Kind::kStft:
      return Stft(in[0], config.stft());
    case Kind::kIstft:
      return Istft(in[0]);
    case Kind::kInverseDft:
      return InverseDft(in[0]);
    case Kind::kMagnitude:
      return Magnitude(in[0], config.magnitude());
    case Kind::kMel:
      return Mel(in[0], config.mel());
    case Kind::kLog:
      return Log(in[0], config.log());
    case Kind::kMultiply:
      return Multiply(in[0], in[1]);
    default:
      Reject(
          "it needs one of model, resample, frame, overlapAdd, stft, istft, inverseDft, "
          "magnitude, mel, log and multiply");
  }
}

// Adds the stages of one config to a plan.
class Planner {
 public:
  // `prefix` begins the names of its weights. `stages` counts those of all configs.
  Planner(Plan& plan, const v1::ModelConfig& config, Members members, std::string prefix,
          int64_t& stages)
      : plan_(plan),
        config_(config),
        members_(members),
        prefix_(std::move(prefix)),
        stages_(stages) {}

  // Gives the outputs.
  Named Run(size_t input) {
    origin_ = "the input";
    size_t last = names_[Pipeline::kInput] = AtOwnRate(input);
    for (int index = 0; index < config_.pipeline_size(); ++index) {
      const v1::StageConfig& stage = config_.pipeline(index);
      origin_ = Describe(stage, index + 1);
      try {
        const Named results = AddStage(stage, last);
        Name(stage.name(), results);
        last = results[0].second;
      } catch (graph::BuildError& thrown) {
        thrown.error.message = Format("{}: {}", origin_, thrown.error.message);
        throw;
      }
    }
    origin_ = "an output";
    const std::string& own = config_.pipeline().rbegin()->name();
    if (config_.outputs().empty()) return {{own.empty() ? "y" : own, AtOwnRate(last)}};
    Named outputs;
    for (const std::string& name : config_.outputs()) {
      if (std::ranges::contains(outputs | std::views::keys, name))
        Reject(R"("outputs" has {} twice)", Quoted(name));
      outputs.emplace_back(name, AtOwnRate(Find(name, "outputs")));
    }
    return outputs;
  }

 private:
  size_t Find(const std::string& name, std::string_view key) const {
    if (const auto found = names_.find(name); found != names_.end()) return found->second;
    if (key == "takes" && std::ranges::contains(config_.pipeline(), name, &v1::StageConfig::name))
      Reject("it takes {}, which does not come before it; stages form no cycle", Quoted(name));
    Reject("{} has {}, and nothing has that name; there are {}", Quoted(key), Quoted(name),
           Abridged(names_ | std::views::keys | std::views::transform(Quoted)));
  }

  void Name(const std::string& name, const Named& results) {
    if (name.empty()) return;
    const auto add = [&](const std::string& own, size_t signal) {
      if (!names_.emplace(own, signal).second) Reject("the name {} is taken", Quoted(own));
    };
    add(name, results[0].second);
    for (const auto& [own, signal] : results) {
      if (!own.empty()) add(Format("{}.{}", name, own), signal);
    }
  }

  Named Add(Stage stage, std::vector<size_t> takes) {
    const int64_t own = plan_.signals[0].timing.rate, rate = plan_.signals[takes[0]].timing.rate;
    const int64_t unit = stage.unit * own / std::gcd(stage.unit * own, rate);
    if (unit > kMostFrame || std::lcm(plan_.frame, unit) > kMostFrame) {
      Reject(
          "it works on {} samples at a time, and the stages before it on {}; these have no "
          "common multiple up to {}",
          unit, plan_.frame, kMostFrame);
    }
    plan_.frame = std::lcm(plan_.frame, unit);
    stage.result_names.resize(stage.results.size());
    Named results;
    for (const auto& [name, signal] : std::views::zip(stage.result_names, stage.results)) {
      results.emplace_back(name, plan_.signals.size());
      plan_.signals.push_back(signal);
    }
    plan_.steps.emplace_back(std::move(stage), std::move(takes), prefix_ + origin_);
    return results;
  }

  size_t AtOwnRate(size_t signal) {
    const Signal own = plan_.signals[signal];
    if (!own.is_audio() || own.timing.rate == config_.sample_rate()) return signal;
    return Add(Resample(own, config_.sample_rate()), {signal})[0].second;
  }

  // Delays each to the time of the latest.
  void Align(std::vector<size_t>& takes) {
    const auto lag_of = [&](size_t signal) { return plan_.signals[signal].timing.lag; };
    const Signal latest = plan_.signals[std::ranges::max(takes, {}, lag_of)];
    for (size_t& signal : takes) {
      const Signal own = plan_.signals[signal];
      const int64_t ahead = latest.timing.lag - own.timing.lag;
      if (ahead == 0 || own.timing.rate != latest.timing.rate) continue;
      if (ahead % own.timing.hop != 0)
        Reject(
            "it takes {} that are {} samples ahead of another value, which is no whole number of "
            "frames",
            own.Text(), ahead);
      signal = Add(Delay(own, ahead / own.timing.hop), {signal})[0].second;
    }
  }

  Named AddStage(const v1::StageConfig& stage, size_t last) {
    if (++stages_ > kMostStages || stage.takes_size() > kMostStages)
      Reject("a pipeline has {} stages at most, with those of its members", kMostStages);
    if (!stage.inputs().empty() || !stage.outputs().empty())
      Reject(R"("inputs" and "outputs" are for a pipeline of tensors; use "takes" and "name")");
    std::vector<size_t> takes;
    for (const std::string& name : stage.takes()) takes.push_back(Find(name, "takes"));
    if (takes.empty()) takes = {last};
    Align(takes);
    const auto in = takes | std::views::transform([&](size_t at) { return plan_.signals[at]; }) |
                    std::ranges::to<std::vector>();
    if (!stage.has_model()) return Add(BuiltIn(stage, in), takes);
    const auto& member = *std::ranges::find(members_, stage.model(), &Model::name);
    const std::string prefix = prefix_ + stage.model() + "/";
    if (!member->pipeline) {
      const auto delay = stage.has_delay() ? std::optional<int64_t>(stage.delay()) : std::nullopt;
      return Add(CallModel(in, member, delay, prefix), takes);
    }
    if (in.size() != 1 || !in[0].is_audio() || stage.has_delay())
      Reject(R"(it is a pipeline, so it takes audio alone and no "delay"; it gets {})",
             in[0].Text());
    v1::ModelConfig inner;
    if (!inner.ParseFromString(member->config)) Reject("its config does not parse");
    return Planner(plan_, inner, member->members, prefix, stages_).Run(takes[0]);
  }

  Plan& plan_;
  const v1::ModelConfig& config_;
  Members members_;
  std::string prefix_, origin_;
  int64_t& stages_;
  std::map<std::string, size_t> names_;
};

}  // namespace

Plan Plan::Of(const v1::ModelConfig& config, Members members) {
  Plan plan{.signals = {{{config.sample_rate()}}}};
  int64_t stages = 0;
  plan.outputs = Planner(plan, config, members, "", stages).Run(0);
  plan.frame *= onnx::lowering::CeilDiv(kLeastFrame, plan.frame);
  int64_t values = 0;
  for (const Signal& signal : plan.signals) {
    values +=
        plan.frame * signal.timing.rate / config.sample_rate() / signal.timing.hop * signal.width;
    if (values > kMostValues) {
      Reject(
          "its stages would make more than {} values in a step of {} samples; choose hops with a "
          "smaller common multiple",
          kMostValues, plan.frame);
    }
  }
  return plan;
}

std::vector<Value> Plan::Build(const Context& context, const Value& audio,
                               std::span<Value> states) const {
  std::vector<Value> values = {context.b.Unsqueeze(audio, 1)};
  const auto value_of = std::views::transform([&](size_t signal) { return values[signal]; });
  for (const auto& [stage, takes, origin] : steps) {
    context.b.set_origin(origin);
    const std::vector<Value> inputs = takes | value_of | std::ranges::to<std::vector>();
    std::ranges::copy(stage.build(context, inputs, states.first(stage.states.size())),
                      std::back_inserter(values));
    states = states.subspan(stage.states.size());
  }
  return outputs | std::views::values | value_of | std::ranges::to<std::vector>();
}

}  // namespace rondo::pipeline
