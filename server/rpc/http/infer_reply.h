// The Open Inference Protocol's response in JSON, with Triton's binary tensors after it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "inference/inference.pb.h"
#include "server/rpc/http/response.h"
#include "server/runtime/queue_bytes.h"

namespace rondo::http {

struct InferReply {
  // Where an output's values go.
  enum class Form : uint8_t { kJson, kBinary, kSharedMemory };

  inference::ModelInferResponse message;
  std::map<std::string, Form> forms;  // Of the outputs that the request names.
  Form form = Form::kJson;            // For the others.
  std::shared_ptr<QueueBytes::Lease> lease;
};

// Its body keeps the reply.
Response ResponseOf(std::shared_ptr<const InferReply> reply);
// Whether that has to measure much JSON, which it does where binary tensors follow.
bool IsSlowToBegin(const InferReply& reply);

}  // namespace rondo::http
