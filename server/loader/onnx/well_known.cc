#include "server/loader/onnx/well_known.h"

#include <absl/strings/escaping.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <string>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "onnx/onnx.pb.h"
#include "server/loader/config.h"
#include "server/loader/onnx/well_known_files.h"

namespace rondo::onnx {
namespace {

std::string Sha256(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> sum{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), sum.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(sum.data()), sum.size()});
}

bool HasConstantsOf(const v1::ModelConfig& known, const v1::ModelConfig& stored) {
  return std::ranges::all_of(stored.constants(), [&](const auto& constant) {
    const auto found = known.constants().find(constant.first);
    return found != known.constants().end() && found->second == constant.second;
  });
}

std::string DescribeWidth(const v1::ModelConfig& known) {
  std::string text = Format(R"({} in all ("frame": {}, "overlap": {}))",
                            known.frame() + known.overlap(), known.frame(), known.overlap());
  for (const auto& [name, value] : known.constants())
    text += Format(" where {} is {}", Quoted(name), value);
  return text;
}

}  // namespace

std::optional<WellKnown> WellKnown::Find(std::string_view file) {
  std::string hash = Sha256(file);
  if (ModelMetadata metadata; file.contains(kTrainedFromKey) && metadata.ParseFromString(file)) {
    for (const Tensor::Entry& entry : metadata.metadata_props()) {
      if (entry.key() == kTrainedFromKey) hash = entry.value();
    }
  }
  WellKnown known;
  known.sha256_ = hash;
  for (const WellKnownFile& row : kWellKnownFiles) {
    if (row.sha256 != hash) continue;
    known.title_ = row.title;
    known.configs_.push_back(ParseConfig(row.config).value());
  }
  return known.configs_.empty() ? std::nullopt : std::optional(std::move(known));
}

std::optional<v1::ModelConfig> WellKnown::Complete(const v1::ModelConfig& stored) const {
  if (!stored.state().empty() || !stored.held().empty() || stored.overlap() > 0 ||
      stored.batch_axis() > 0) {
    return std::nullopt;
  }
  for (v1::ModelConfig config : configs_) {
    if (!HasConstantsOf(config, stored)) continue;
    config.MergeFrom(stored);
    return config;
  }
  return std::nullopt;
}

std::optional<TrainedWidths> WellKnown::WidthsUnder(const v1::ModelConfig& config) const {
  if (configs_[0].frame() == 0 || (config.state().empty() && config.overlap() == 0))
    return std::nullopt;
  TrainedWidths trained;
  for (const v1::ModelConfig& known : configs_) {
    if (!HasConstantsOf(known, config)) continue;
    trained.widths.push_back(
        {known.frame() + known.overlap(), {known.constants().begin(), known.constants().end()}});
  }
  trained.explanation =
      Format("{}, which was trained for {}; remove its config, or set those keys there", title_,
             Join(configs_ | std::views::transform(DescribeWidth), ", and for "));
  return trained;
}

void WellKnown::DescribeAudio(const v1::ModelConfig& config, Signature& signature) const {
  for (const WellKnownFile& row : kWellKnownFiles) {
    if (row.sha256 != sha256_ || !HasConstantsOf(ParseConfig(row.config).value(), config)) continue;
    signature.sample_rate = row.sample_rate;
    signature.delay = row.delay;
    return;
  }
}

}  // namespace rondo::onnx
