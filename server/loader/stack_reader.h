// Finds the recurrent stack in a PyTorch state_dict.
#pragma once

#include "base/result.h"
#include "rondo/v1/config.pb.h"
#include "server/loader/state_dict.h"
#include "server/model/bare_stack.h"

namespace rondo {

// Sets the model's spec, whose precision is already chosen, and its stack's weights. The tensors
// are those of an nn.LSTM, nn.GRU or nn.RNN, or of one of their cells. A plain RNN whose activation
// the config leaves open is read with tanh.
Status ReadStack(StateDict& dict, const v1::RecurrentConfig& config, BareStack& model);

}  // namespace rondo
