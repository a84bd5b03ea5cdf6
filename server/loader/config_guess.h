// A config for a user to paste, where the weights do not settle what a model computes.
#pragma once

#include <string>

#include "rondo/v1/config.pb.h"
#include "server/loader/state_dict.h"
#include "server/model/bare_stack.h"

namespace rondo {

// `config`, which gave `model`, on one line and with a guess at what it leaves open: a plain RNN's
// activation, and the place of each unused tensor.
std::string SuggestConfig(v1::ModelConfig config, const BareStack& model, const StateDict& dict);

}  // namespace rondo
