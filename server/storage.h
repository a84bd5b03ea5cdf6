// The services' way to the folders of models and of checkpoints.
#pragma once

#include "server/reloader.h"
#include "server/rpc/server_context.h"
#include "server/server.h"

namespace rondo {

// The arguments outlive the result. It makes the folder of checkpoints, where one is named.
Result<Storage> OpenStorage(const ServerOptions& options, const Runtime& runtime,
                            Reloader& reloader);

}  // namespace rondo
