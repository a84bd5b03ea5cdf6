// A server's parts without its port, for the fuzzers. They run in a folder that seeds.py has
// filled.
#pragma once

#include <string_view>

#include "fuzz/mutator.h"
#include "server/rpc/server_context.h"

namespace rondo::fuzz {

// It serves the folder "models", within small limits.
ServerContext& Server();

// Loads a model's file as the server does, and puts it on a device, which runs it once.
void LoadAndRun(std::string_view ending, std::string_view weights, std::string_view config);

// Gives a small tensor of rondo.v1 as many bytes as its shape needs.
void MendTensor(Message& message);

// Ends the process where a promise is broken.
void Expect(bool kept, std::string_view promise);
// Of any error that input causes.
void ExpectClear(const Error& error);

}  // namespace rondo::fuzz
