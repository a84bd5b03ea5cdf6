#include "server/loader/triton_config.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "server/loader/triton/text.h"
#include "triton/config.pb.h"

namespace rondo {
namespace {

bool ResemblesPolicy(std::string_view text) {
  const auto has = [&](std::string_view part) { return absl::StrContainsIgnoreCase(text, part); };
  const bool other = has("model_version") || has("transaction_") || has("queue_") || has("host_");
  return !other && (has("version") || has("polic"));
}

Result<VersionPolicy> Translate(const triton::FileChoice& message) {
  VersionPolicy policy;
  if (!message.has_version_policy()) return policy;
  const triton::VersionPolicy& given = message.version_policy();
  if (given.has_latest()) {
    policy.count = given.latest().num_versions();
  } else if (given.has_specific()) {
    policy.specific = {given.specific().versions().begin(), given.specific().versions().end()};
    policy.count = std::ssize(policy.specific);
  } else {
    policy.count = std::numeric_limits<int64_t>::max();
  }
  if (policy.count > 0) return policy;
  return Invalid(R"(its version_policy allows no version; set "num_versions" or "versions")");
}

}  // namespace

Result<TritonConfig> ParseTritonConfig(std::string_view text) {
  triton::FileChoice message;
  const TextFaults faults = ParseText(text, message);
  std::string fault = std::ranges::any_of(faults.words, ResemblesPolicy) ? faults.error : "";
  // An unknown field that is in the policy, or that resembles it, is a misspelling.
  const auto misspelt = std::ranges::find_if(faults.unknown, ResemblesPolicy);
  if (misspelt != faults.unknown.end()) fault = *misspelt;
  if (!fault.empty())
    return Invalid("it does not parse, so its version_policy is unknown; mend {}", fault);
  RONDO_ASSIGN(VersionPolicy policy, Translate(message));
  return TritonConfig{std::move(policy), message.default_model_filename()};
}

}  // namespace rondo
