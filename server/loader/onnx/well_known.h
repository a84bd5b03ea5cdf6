// Public ONNX files whose configs are known, by the SHA-256 of the file.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/v1/config.pb.h"
#include "server/model/signature.h"

namespace rondo::onnx {

class WellKnown {
 public:
  // In the metadata of a file that has such a one's nodes and trained weights: that one's SHA-256.
  static constexpr std::string_view kTrainedFromKey = "rondo.trained_from";

  static std::optional<WellKnown> Find(std::string_view file);

  const std::string& sha256() const { return sha256_; }
  std::string_view title() const { return title_; }

  // A stored config with what it leaves out. Nothing where it has the server hold anything itself,
  // or has constants for which no config is known.
  std::optional<v1::ModelConfig> Complete(const v1::ModelConfig& stored) const;

  // Nothing where any width that runs is right, or where callers keep the state themselves.
  std::optional<TrainedWidths> WidthsUnder(const v1::ModelConfig& config) const;
  // Gives it the rate and the delay that the file has under that config.
  void DescribeAudio(const v1::ModelConfig& config, Signature& signature) const;

 private:
  std::string sha256_;
  std::string_view title_;
  std::vector<v1::ModelConfig> configs_;  // They differ in their constants. The first is usual.
};

}  // namespace rondo::onnx
