// Between the service's messages and the runtime's structs.
#pragma once

#include "proto/translate.h"
#include "rondo/v1/training.pb.h"
#include "server/model/call.h"
#include "server/runtime/job.h"
#include "server/runtime/training/trainer.h"

namespace rondo {

// The results of these view the message's bytes, or those that `find` gives.
Result<Request> ReadRequest(const v1::ForwardRequest& message, const FindShared& find = {});
Result<Request> ReadRequest(const v1::BackwardRequest& message, const FindShared& find = {});
Result<StepRequest> ReadRequest(const v1::StepRequest& message);
Result<StepRequest> ReadRequest(const v1::EvaluateRequest& message);

// That a request with those fields leaves no doubt about the layout of its x.
Status CheckLayout(const Model& model, bool batch_first, bool time_first);

void WriteExecution(const Model& model, const Outcome& outcome, v1::Execution& message);

// These take the outcome's tensors.
void WriteResponse(const Model& model, Outcome& outcome, v1::ForwardResponse& message);
void WriteResponse(const Model& model, Outcome& outcome, v1::BackwardResponse& message);
void WriteResponse(const Model& model, const Call& call, Outcome& outcome,
                   v1::InferResponse& message);

}  // namespace rondo
