// A version's file of weights, in either format, as a publish reads and rewrites it.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "server/loader/publish.h"

namespace rondo {

class VersionFile {
 public:
  // It needs the format of the publication's model. The publication outlives it.
  static Result<std::unique_ptr<VersionFile>> Read(const std::filesystem::path& path,
                                                   std::string config,
                                                   const Publication& publication);
  virtual ~VersionFile() = default;

  // The trainer that has published it, if any.
  virtual std::string publisher() const = 0;
  // Whether it is the version that the trainer began with.
  virtual bool IsOrigin() const = 0;

  // Once. Gives the bytes of this file with the trained weights in it, so that all else is still
  // there. It fails where those would not be served as the trained model.
  virtual Result<std::string> WithTrainedWeights() = 0;
};

}  // namespace rondo
