// A config with no weights, which composes served models and built-in stages into one graph.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "rondo/v1/config.pb.h"
#include "server/model/model.h"

namespace rondo {

// Gives the version of a model that a pipeline is to have. An empty number leaves the choice to it.
using FindMember = std::function<Result<std::shared_ptr<const Model>>(const std::string& name,
                                                                      std::string_view number)>;

bool HasKeysOfPipeline(const v1::ModelConfig& config);

// The models that its stages name, each once.
std::vector<std::string> MemberNames(const v1::ModelConfig& config);

// Its version follows from its members'. Its `config` lists them too, so that a snapshot says all
// that its sequence needs. The name is left to the caller.
Result<Model> BuildPipeline(v1::ModelConfig config, const FindMember& find);

}  // namespace rondo
