#include "kernels/cuda/layer.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/cuda/weights.h"

namespace rondo::cuda {
namespace {

static_assert(Layer::kMaxSteps <= kMaxSteps);

Matrix AsColumn(const Matrix& row) { return {row.data, row.type, row.size(), 1}; }

class GpuLayer : public Layer {
 public:
  GpuLayer(Launcher& launcher, const LayerSpec& spec, const LayerWeights& weights)
      : launcher_(launcher),
        context_(launcher.context()),
        spec_(spec),
        padded_(PaddedSize(spec)),
        slots_(padded_ * SlotsOf(spec.cell)),
        gradient_type_(ProblemOf(Pass::kBackward).operand_type()),
        bias_(context_.Upload(Bias(spec, weights), {1, slots_})),
        input_rows_(context_.Upload(SlottedRows(spec, kWeightIh))),
        recurrent_rows_(context_.Upload(SlottedRows(spec, kWeightHh))) {
    const Buffer input = context_.Upload(InputWeights(spec, weights), {slots_, spec.input_size});
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      const Problem problem = ProblemOf(pass);
      const auto upload = [&](const std::vector<float>& values, Extent extent) {
        return context_.CopyOf(context_.Upload(values, extent), problem.operand_type());
      };
      const std::vector<float> recurrent = RecurrentWeights(spec, weights[kWeightHh], problem);
      PassWeights& own = weights_[std::to_underlying(pass)];
      own.input = context_.CopyOf(input, problem.operand_type());
      own.recurrent =
          upload(FilledRows(recurrent, problem), {problem.filled_rows(), problem.depth()});
      const std::vector<float> fragments = Fragments(recurrent, problem);
      own.fragments = upload(fragments, {std::ssize(fragments) / 256, 256});
    }
  }

  // In place, so the graphs that were captured stay good.
  bool Replace(const PerWeight<Matrix>& from) override {
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      PassWeights& own = weights_[std::to_underlying(pass)];
      if (own.recurrent_sources.data == nullptr) FindSources(ProblemOf(pass), own);
    }
    GraphCache::Key key;
    for (const Matrix& weight : from) key.addresses.push_back(weight.data);
    graphs_.Run(context_, std::move(key), [&] { Pack(from); });
    return true;
  }

  std::string_view kernel(const Load& load) const override {
    return launcher_
        .PlanFor({ProblemOf(load.pass), load.batch, load.steps, static_cast<int>(load.directions),
                  static_cast<int>(spec_.input_size)})
        .kernel();
  }

  int64_t TapeBytes(const Window& window) override {
    const Tape tape = TapeAt(nullptr, window.tokens());
    return tape.slots.bytes() + tape.carried.bytes() + tape.operands.bytes();
  }

  void Forward(const ForwardArguments& arguments) override {
    Run<ForwardWork>({{this, &arguments}});
  }
  void Backward(const BackwardArguments& arguments) override {
    Run<BackwardWork>({{this, &arguments}});
  }

  void ForwardBeside(const ForwardArguments& own, Layer& other,
                     const ForwardArguments& others) override {
    Run<ForwardWork>({{this, &own}, {static_cast<GpuLayer*>(&other), &others}});
  }
  void BackwardBeside(const BackwardArguments& own, Layer& other,
                      const BackwardArguments& others) override {
    Run<BackwardWork>({{this, &own}, {static_cast<GpuLayer*>(&other), &others}});
  }

 private:
  struct PassWeights {
    Buffer input, recurrent, fragments;
    Buffer recurrent_sources, fragment_sources;  // For Context::Pick, once a trainer needs them.
  };

  // As recurrence.h describes them.
  struct Tape {
    Matrix slots, carried, operands;
  };

  // One direction's scratch memory, and what it does before and after the recurrence.
  struct ForwardWork {
    static constexpr Pass kPass = Pass::kForward;
    using Arguments = ForwardArguments;

    ForwardWork(GpuLayer& layer, const Arguments& in, const Launch& launch)
        : layer(layer),
          in(in),
          tape(layer.TapeAt(in.tape, in.x.rows)),
          fused(launch.fuses_input()) {
      if (in.tape == nullptr && !fused)
        tape.slots = scratch = layer.context_.Allocate(tape.slots.type, {in.x.rows, layer.slots_});
    }

    static const ForwardArguments& ForwardOf(const Arguments* in) { return *in; }
    std::vector<const void*> Addresses() const {
      return {in.x.data, in.y.data, in.state.h.data, in.state.c.data, in.tape, scratch.data};
    }

    Direction Memory() const {
      return {.slots = tape.slots.data,
              .carried = tape.carried.row(),
              .h = in.state.h.row(),
              .c = in.state.c.row(),
              .bias = layer.bias_.row(),
              .y = in.y.data,
              .operands = tape.operands.data};
    }

    void Before() const {
      if (fused) return;
      layer.context_.Multiply(in.x, layer.WeightsOf(kPass).input, tape.slots,
                              {.transpose_b = true});
    }
    void After() const {}

    GpuLayer& layer;
    const Arguments& in;
    Tape tape;
    bool fused;
    Buffer scratch;
  };

  struct BackwardWork {
    static constexpr Pass kPass = Pass::kBackward;
    using Arguments = BackwardArguments;

    BackwardWork(GpuLayer& layer, const Arguments& in, const Launch& launch)
        : layer(layer), in(in), tape(layer.TapeAt(in.forward.tape, in.dy.rows)) {
      Context& context = layer.context_;
      const DType type = layer.gradient_type_;
      const Matrix& x = in.forward.x;
      if (SlotsOf(layer.spec_.cell) > 1) tape.slots.type = type;
      if (tape.slots.type != type) narrow_slots = context.Allocate(type, {x.rows, layer.slots_});
      if (in.gradients == nullptr) return;
      if (x.type != type) narrow_x = context.Allocate(type, {x.rows, x.columns});
      dweights =
          context.Allocate(DType::kF32, {layer.slots_, std::max(x.columns, tape.operands.columns)});
      if (layer.spec_.bias)
        dbias = context.Allocate(DType::kF32, {launch.bias_rows() + 1, layer.slots_});
    }

    static const ForwardArguments& ForwardOf(const Arguments* in) { return in->forward; }
    std::vector<const void*> Addresses() const {
      std::vector<const void*> all = {
          in.forward.x.data, in.forward.tape,   in.dy.data,    in.dx.data,    in.dstate.h.data,
          in.dstate.c.data,  narrow_slots.data, narrow_x.data, dweights.data, dbias.data};
      for (const Matrix& gradient : in.gradients == nullptr ? PerWeight<Matrix>() : *in.gradients)
        all.push_back(gradient.data);
      return all;
    }

    Direction Memory() const {
      return {.slots = tape.slots.data,
              .carried = tape.carried.row(),
              .h = in.dstate.h.row(),
              .c = in.dstate.c.row(),
              .dy = in.dy.row(),
              .dbias = dbias.row()};
    }

    void Before() const { layer.context_.Zero(dbias); }

    void After() const {
      Context& context = layer.context_;
      context.Copy(tape.slots, narrow_slots);
      const Matrix& dslots = narrow_slots.empty() ? tape.slots : narrow_slots;
      context.Multiply(dslots, layer.WeightsOf(kPass).input, in.dx, {});
      if (in.gradients == nullptr) return;
      const PerWeight<Matrix>& to = *in.gradients;
      const Matrix dinput = dweights.Columns(0, in.dx.columns);
      const Matrix drecurrent = dweights.Columns(0, tape.operands.columns);
      context.Copy(in.forward.x, narrow_x);
      context.Multiply(dslots, narrow_x.empty() ? in.forward.x : narrow_x, dinput,
                       {.transpose_a = true});
      context.Copy(dinput, to[kWeightIh], {.from_rows = layer.input_rows_, .add = true});

      // A reset-before GRU's last gate multiplies the second phase's operand.
      context.Multiply(dslots, tape.operands, drecurrent, {.transpose_a = true});
      const int64_t size = layer.spec_.hidden_size;
      const int64_t late = drecurrent.columns > layer.padded_ ? size : 0;
      const auto add_rows = [&](int64_t column, int64_t first, int64_t count) {
        context.Copy(drecurrent.Columns(column, size), to[kWeightHh].Rows(first, count),
                     {.from_rows = layer.recurrent_rows_.Rows(first, count), .add = true});
      };
      add_rows(0, 0, to[kWeightHh].rows - late);
      add_rows(layer.padded_, to[kWeightHh].rows - late, late);

      if (dbias.empty()) return;
      const Matrix sum = dbias.Rows(dbias.rows - 1, 1);
      context.SumRows(dbias.Rows(0, dbias.rows - 1), sum);
      context.Copy(AsColumn(sum), AsColumn(to[kBiasIh]),
                   {.from_rows = layer.input_rows_, .add = true});
      context.Copy(AsColumn(sum), AsColumn(to[kBiasHh]),
                   {.from_rows = layer.recurrent_rows_, .add = true});
    }

    GpuLayer& layer;
    const Arguments& in;
    Tape tape;
    Buffer narrow_slots, narrow_x;
    Buffer dweights;  // Slotted: of the input weights, then of the recurrent ones.
    Buffer dbias;     // The kernel's rows, and one for their sum.
  };

  template <typename Work>
  void Run(
      std::initializer_list<std::pair<GpuLayer*, const typename Work::Arguments*>> directions) {
    Launch launch(launcher_, ProblemOf(Work::kPass), spec_,
                  Work::ForwardOf(directions.begin()->second).window,
                  static_cast<int>(directions.size()));
    std::vector<Work> works;
    works.reserve(directions.size());
    std::vector<const void*> addresses;
    for (const auto& [layer, arguments] : directions) {
      const Work& work = works.emplace_back(*layer, *arguments, launch);
      const PassWeights& weights = layer->WeightsOf(Work::kPass);
      launch.Add(work.Memory(), {Work::ForwardOf(arguments).x, weights.input, weights.recurrent,
                                 weights.fragments});
      std::ranges::copy(work.Addresses(), std::back_inserter(addresses));
    }
    launch.Run(
        graphs_, std::move(addresses), [&] { std::ranges::for_each(works, &Work::Before); },
        [&] { std::ranges::for_each(works, &Work::After); });
  }

  void Pack(const PerWeight<Matrix>& from) {
    context_.Zero(bias_);
    context_.Copy(AsColumn(from[kBiasIh]), AsColumn(bias_), {.to_rows = input_rows_, .add = true});
    context_.Copy(AsColumn(from[kBiasHh]), AsColumn(bias_),
                  {.to_rows = recurrent_rows_, .add = true});
    for (const PassWeights& own : weights_) {
      context_.Copy(from[kWeightIh], own.input, {.to_rows = input_rows_});
      context_.Pick(from[kWeightHh], own.recurrent_sources, own.recurrent);
      context_.Pick(from[kWeightHh], own.fragment_sources, own.fragments);
    }
  }

  void FindSources(const Problem& problem, PassWeights& own) {
    std::vector<int32_t> sources(spec_.extent(kWeightHh).size());
    std::ranges::iota(sources, 1);
    sources = RecurrentWeights(spec_, sources, problem);
    if (!own.fragments.empty()) own.fragment_sources = context_.Upload(Fragments(sources, problem));
    // Last, so that a failure leaves it absent.
    own.recurrent_sources = context_.Upload(FilledRows(sources, problem));
  }

  Problem ProblemOf(Pass pass) const {
    return {spec_.cell, spec_.precision, pass, static_cast<int>(padded_)};
  }
  const PassWeights& WeightsOf(Pass pass) const { return weights_[std::to_underlying(pass)]; }

  Tape TapeAt(void* memory, int64_t tokens) const {
    const bool gated = SlotsOf(spec_.cell) > 1;
    const auto after = [&](const Matrix& matrix) { return matrix.Rows(tokens, 0).data; };
    Tape tape{{memory, gated ? spec_.precision : DType::kF32, tokens, slots_}};
    tape.carried = {after(tape.slots), DType::kF32, tokens, gated ? padded_ : 0};
    tape.operands = {after(tape.carried), gradient_type_, tokens,
                     padded_ * ProblemOf(Pass::kForward).phases()};
    return tape;
  }

  Launcher& launcher_;
  Context& context_;
  LayerSpec spec_;
  int64_t padded_;
  int64_t slots_;  // Of all units.
  DType gradient_type_;
  Buffer bias_, input_rows_, recurrent_rows_;
  std::array<PassWeights, 2> weights_;
  GraphCache graphs_;
};

}  // namespace

std::unique_ptr<Layer> MakeLayer(Launcher& launcher, const LayerSpec& spec,
                                 const LayerWeights& weights) {
  return std::make_unique<GpuLayer>(launcher, spec, weights);
}

}  // namespace rondo::cuda
