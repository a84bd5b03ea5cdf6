// An ONNX file, with its config, if any, as the name of its producer. It is imported, compiled and
// run once. A file for the fallback is refused, since that program is not beside the fuzzer.

#include "fuzz/harness.h"
#include "onnx/onnx.pb.h"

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
