#include "server/rpc/model_info.h"

#include <algorithm>

#include "kernels/accuracy.h"
#include "server/model/differentiable.h"
#include "server/model/first_states.h"
#include "server/model/pipeline.h"

namespace rondo {
namespace {

void Describe(const Port& port, v1::TensorInfo& info) {
  info.set_name(port.name);
  info.set_type(Name(port.type));
  info.mutable_shape()->Assign(port.shape.begin(), port.shape.end());
}

void Describe(const BareStack& stack, v1::ModelInfo& info) {
  const StackSpec& spec = stack.spec;
  info.set_cell(Name(spec.cell));
  info.set_layers(spec.layers);
  info.set_directions(spec.directions);
  info.set_hidden_size(spec.hidden_size);
  info.set_projection_size(spec.projection_size);
  info.set_vocabulary_size(stack.embedding ? stack.embedding->extent.rows : 0);
}

void DescribePipeline(const Model& model, v1::PipelineInfo& info) {
  const Pipeline& pipeline = *model.pipeline;
  info.set_sample_rate(pipeline.sample_rate);
  info.set_delay_seconds(pipeline.DelaySeconds());
  for (const Pipeline::Output& output : pipeline.outputs) {
    v1::PipelineOutput& message = *info.add_outputs();
    message.set_name(output.name);
    message.set_audio(output.audio);
    if (output.audio) continue;
    const auto rate = static_cast<double>(output.timing.rate);
    message.set_start_seconds(static_cast<double>(-output.timing.lag) / rate);
    message.set_row_seconds(static_cast<double>(output.timing.hop) / rate);
  }
  for (const std::shared_ptr<const Model>& member : model.members) {
    v1::PipelineMember& message = *info.add_members();
    message.set_model(member->name);
    message.set_version(member->version);
  }
}

void DescribeStates(const Model& model, v1::ModelInfo& info) {
  for (const Port& port : FirstStatePorts(model)) {
    const bool held = std::ranges::any_of(model.signature.states, [&](const StatePort& state) {
      return state.kind == StatePort::Kind::kHeld && state.name == port.name;
    });
    Describe(port, held ? *info.add_held() : *info.add_states());
  }
}

void Describe(const Version& version, v1::ModelInfo& info) {
  const Model& model = *version.model;
  const Model& stored = model.as_stored();
  info.set_hash(stored.identity.hash);
  info.set_sequences(version.sequences());
  info.set_version(model.version);
  info.set_format(model.is_pipeline() ? "pipeline" : model.from_onnx ? "onnx" : "safetensors");
  info.set_engine(model.is_stack() ? "native" : "graph");
  info.set_engine_reason(model.engine_reason);
  info.set_batch_first(model.batch_first);
  info.set_streamable(CheckHasSequences(model) &&
                      (model.is_stack() || model.signature.inputs.size() == 1));
  if (model.is_stack()) Describe(model.stack(), info);
  if (model.pipeline) DescribePipeline(model, *info.mutable_pipeline());
  if (const Status has = CheckHasGradients(model)) {
    const Model& named = stored.is_stack() || stored.differentiable ? stored : model;
    for (const std::string& gradient : GradientNames(named)) info.add_gradients(gradient);
  } else {
    info.set_no_gradients_reason(has.error().message);
  }
  info.set_module(stored.module);
  info.set_precision(NameOfPrecision(model.precision));
  info.set_input_size(model.callers_signature().input_size);
  info.set_output_size(model.callers_signature().output_size);
  info.set_frame(model.signature.frame);
  info.set_sample_rate(model.signature.sample_rate);
  info.set_last_step(model.signature.last_step);
  for (const Port& port : model.listed_signature().inputs) Describe(port, *info.add_inputs());
  for (const Port& port : model.listed_signature().outputs) Describe(port, *info.add_outputs());
  if (CheckHasSequences(model)) DescribeStates(model, info);
  for (const std::unique_ptr<LoadedModel>& loaded : version.For({}).loaded) {
    v1::Placement& message = *info.add_placements();
    message.set_device(loaded->device().name());
    message.set_forward_kernel(loaded->kernel(Pass::kForward));
    message.set_backward_kernel(loaded->kernel(Pass::kBackward));
  }
  info.mutable_notes()->Add(version.notes.begin(), version.notes.end());
  if (!model.no_streams_reason.empty()) info.add_notes("no streams: " + model.no_streams_reason);
}

}  // namespace

void DescribeModels(const Runtime& runtime,
                    google::protobuf::RepeatedPtrField<v1::ModelInfo>& all) {
  for (const auto& [name, entry] : runtime.catalog()) {
    v1::ModelInfo& info = *all.Add();
    info.set_name(name);
    info.set_refusal(entry.refusal);
    if (!entry.served) continue;
    Describe(*entry.served, info);
    info.mutable_notes()->Add(entry.notes.begin(), entry.notes.end());
    info.set_share(entry.ShareOf(*entry.served));
    for (const std::shared_ptr<const Version>& version : entry.others) {
      v1::ModelInfo& other = *info.add_other_versions();
      other.set_name(name);
      Describe(*version, other);
      other.set_share(entry.ShareOf(*version));
    }
    for (const std::shared_ptr<const Version>& version : runtime.Retired(name)) {
      v1::RetiredVersion& retired = *info.add_retired();
      retired.set_version(version->model->version);
      retired.set_hash(version->model->as_stored().identity.hash);
      retired.set_sequences(version->sequences());
    }
  }
}

}  // namespace rondo
