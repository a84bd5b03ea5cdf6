// Inference over the Open Inference Protocol's REST form.
#pragma once

#include <memory>
#include <string_view>

#include "server/rpc/http/routes.h"

namespace rondo::http {

// A Handler.
Status Infer(const std::shared_ptr<const Exchange>& exchange, std::string_view body);

}  // namespace rondo::http
