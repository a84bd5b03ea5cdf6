#include "server/loader/version_file.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "files/file.h"
#include "files/safetensors.h"
#include "server/loader/model_hash.h"
#include "server/loader/native_model.h"
#include "server/loader/onnx/trained_file.h"
#include "server/model/differentiable.h"
#include "server/model/rearrange.h"
#include "server/model/triton_interface.h"

namespace rondo {
namespace {

constexpr const char* kPublisherKey = "rondo.publisher";

std::string PublisherIn(const Metadata& metadata) {
  return metadata.contains(kPublisherKey) ? metadata.at(kPublisherKey) : "";
}

std::unexpected<Error> OtherLayers(const Model& model) {
  return Fail(Code::kFailedPrecondition, "the files of model {} now describe other layers",
              Quoted(model.name));
}

// Whether the stack has the trained layers, and those weights.
bool IsTrainedStack(const Model& loaded, const Model& model, const NamedTensors& weights) {
  BareStack trained = model.stack();
  trained.SetParameters(weights);
  trained.spec.precision = loaded.precision;
  return loaded.identity.hash == HashOf(trained);
}

class SafetensorsFile final : public VersionFile {
 public:
  SafetensorsFile(NamedTensors tensors, Metadata metadata, std::string config,
                  const Publication& publication)
      : tensors_(std::move(tensors)),
        metadata_(std::move(metadata)),
        config_(std::move(config)),
        publication_(publication) {}

  std::string publisher() const override { return PublisherIn(metadata_); }

  // Whatever precision the config has had.
  bool IsOrigin() const override {
    const Result<Model> model = BuildModel(tensors_, config_, metadata_);
    if (!model) return false;
    BareStack stack = model->stack();
    return std::ranges::any_of(std::array{DType::kF32, DType::kF16, DType::kBF16}, [&](DType type) {
      stack.spec.precision = type;
      return HashOf(stack) == publication_.origin.hash;
    });
  }

  Result<std::string> WithTrainedWeights() override {
    for (const auto& [name, tensor] : publication_.weights) tensors_[name] = tensor;
    metadata_[kPublisherKey] = publication_.origin.trainers.back();
    if (publication_.model.batch_first) metadata_[kLayoutKey] = kBatchFirstLayout;
    const Result<Model> loaded = BuildModel(tensors_, config_, metadata_);
    if (!loaded || !IsTrainedStack(*loaded, publication_.model, publication_.weights))
      return OtherLayers(publication_.model);
    return SerializeSafetensors(tensors_, metadata_);
  }

 private:
  NamedTensors tensors_;
  Metadata metadata_;
  std::string config_;
  const Publication& publication_;
};

class OnnxFile final : public VersionFile {
 public:
  OnnxFile(std::string bytes, std::filesystem::path folder, std::string config,
           const Publication& publication)
      : bytes_(std::move(bytes)),
        config_(std::move(config)),
        file_{bytes_, std::move(folder), config_, publication.limits},
        publication_(publication) {}

  std::string publisher() const override { return PublisherIn(file_.ReadMetadata()); }

  bool IsOrigin() const override {
    const Result<Model> model = file_.Build();
    return model && model->as_trained().identity.hash == publication_.origin.hash;
  }

  Result<std::string> WithTrainedWeights() override {
    const Model& model = publication_.model;
    const Result<std::string> bytes = file_.With(
        model, publication_.weights, {{kPublisherKey, publication_.origin.trainers.back()}});
    const Result<Model> loaded = bytes.and_then([&](const std::string& own) {
      return onnx::StoredFile{own, file_.folder, config_, file_.limits}.Build();
    });
    if (loaded && IsTrained(*loaded)) return bytes;
    if (!loaded && loaded.error().code == Code::kResourceExhausted)
      return std::unexpected(loaded.error());
    if (!model.is_stack()) return OtherLayers(model);
    return Fail(Code::kFailedPrecondition,
                R"(the file of model {} has other layers, or no place for each of their weights; )"
                R"(fetch the weights, or train it with "graph": true in its config)",
                Quoted(model.name));
  }

 private:
  // The file may hold its weights in a narrower type.
  bool IsTrained(const Model& loaded) const {
    const Model& model = publication_.model;
    const Model& own = loaded.as_trained();
    if (own.is_stack() != model.is_stack() || (!own.is_stack() && !own.differentiable))
      return false;
    const NamedTensors stored = WeightsOf(own);
    const auto is_stored = [](const auto& kept, const auto& trained) {
      const auto rounds_to_it = [&](DType type) {
        return Converted(Converted(trained.second.view(), type).view(), DType::kF32).bytes ==
               kept.second.bytes;
      };
      return kept.first == trained.first &&
             std::ranges::any_of(std::array{DType::kF32, DType::kF16, DType::kBF16}, rounds_to_it);
    };
    if (!std::ranges::equal(stored, publication_.weights, is_stored)) return false;
    return model.is_stack() ? IsTrainedStack(own, model, stored)
                            : own.differentiable->structure == model.differentiable->structure;
  }

  std::string bytes_, config_;
  onnx::StoredFile file_;
  const Publication& publication_;
};

}  // namespace

Result<std::unique_ptr<VersionFile>> VersionFile::Read(const std::filesystem::path& path,
                                                       std::string config,
                                                       const Publication& publication) {
  if (publication.model.from_onnx) {
    RONDO_ASSIGN(std::string bytes, ReadFile(path));
    if (const auto& triton = publication.model.triton; triton && !triton->config.empty())
      config = triton->config;
    return std::make_unique<OnnxFile>(std::move(bytes), path.parent_path(), std::move(config),
                                      publication);
  }
  Metadata metadata;
  RONDO_ASSIGN(NamedTensors tensors, ReadSafetensors(path, &metadata));
  return std::make_unique<SafetensorsFile>(std::move(tensors), std::move(metadata),
                                           std::move(config), publication);
}

}  // namespace rondo
