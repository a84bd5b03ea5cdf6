// From one model's files to the versions of it that are served.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/result.h"
#include "server/loader/repository.h"
#include "server/runtime/runtime.h"

namespace rondo {

// It loads what the config's "versions" or Triton's policy asks for, and publishes nothing. It is
// for one use, by one thread. Its arguments outlive it.
class VersionSet {
 public:
  VersionSet(const Runtime& runtime, const ModelFiles& files, const LoadLimits& limits)
      : runtime_(runtime), files_(files), limits_(limits) {}

  // A version that is refused leaves the others served. Fails where none is left to take new work.
  Result<CatalogEntry> Load();
  // Why versions are not served, or not from their newest files.
  const std::vector<Error>& problems() const { return problems_; }

 private:
  using Found = Result<std::shared_ptr<const Version>>;

  // A version that the policy leaves out never takes the place of one that is served.
  Status CheckStandIn() const;
  // Where its new files are refused, a version that is served stays as it is.
  Found LoadOrKeep(int64_t number);
  // `served` may be null. It is the result where a new one would be no better.
  Found Read(int64_t number, const std::string& stamp,
             const std::shared_ptr<const Version>& served) const;

  const Runtime& runtime_;
  const ModelFiles& files_;
  const LoadLimits& limits_;
  std::vector<Error> problems_;
};

}  // namespace rondo
