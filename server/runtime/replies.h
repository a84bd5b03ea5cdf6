// Hands the outcomes of a batch to their jobs.
#pragma once

#include <vector>

#include "server/runtime/job.h"
#include "server/runtime/reply_pool.h"

namespace rondo {

// There is an outcome for each job. Where the device is `idle`, a lone small reply is delivered on
// this thread. Any other goes to its job's origin, or to the pool.
void DeliverReplies(Jobs jobs, std::vector<Result<Outcome>> outcomes, bool idle, ReplyPool& pool);

}  // namespace rondo
