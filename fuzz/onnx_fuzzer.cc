// An ONNX file, with its config, if any, as the name of its producer.
#include <new>

#include "fuzz/harness.h"
#include "onnx/onnx.pb.h"

// ONNX Runtime's arena takes its memory here, and reports a refusal. AddressSanitizer's own
// operator would end the process in place of throwing.
void* operator new(size_t bytes, std::align_val_t alignment) {
  if (void* memory = operator new(bytes, alignment, std::nothrow)) return memory;
  throw std::bad_alloc();
}

namespace rondo::fuzz {

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  return Replace({data, room}, size, seed, [](const std::string& file, Random& random) {
    return MutatedAs(onnx::Model(), file, random);
  });
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  Server();  // It quietens Protobuf.
  onnx::Model model;
  const bool configured =
      model.ParseFromString({data, size}) && model.producer_name().starts_with('{');
  LoadAndRun(".onnx", {data, size}, configured ? model.producer_name() : "{}");
  return 0;
}

}  // namespace rondo::fuzz
