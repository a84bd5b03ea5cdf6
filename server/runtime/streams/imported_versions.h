// The versions that the snapshots of one message are of.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "server/runtime/runtime.h"
#include "server/runtime/streams/message.h"

namespace rondo {

// It holds each version that it has found. Not thread-safe. Its arguments outlive it.
class ImportedVersions {
 public:
  using Found = Result<std::shared_ptr<const Version>>;

  ImportedVersions(const Runtime& runtime, const std::string& model, const StreamMessage& message)
      : runtime_(runtime), model_(model), unseen_(message.imports) {}

  // The next snapshot whose version is on no device, or null. It stays the next until Supply.
  const Snapshot* NextMissing();
  void Supply(Found found);

  // Fails for one that is still missing.
  Found Of(const Snapshot& snapshot) const;
  void Release() { found_.clear(); }

 private:
  using Key =
      std::tuple<std::string_view, std::string_view, std::optional<std::string_view>, int64_t>;

  static Key KeyOf(const Snapshot& of) { return {of.model, of.model_hash, of.config, of.frame}; }

  const Runtime& runtime_;
  const std::string& model_;
  std::span<const std::pair<SequenceId, Result<Snapshot>>> unseen_;
  std::map<Key, Found> found_;
};

}  // namespace rondo
