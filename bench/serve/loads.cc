#include "bench/serve/loads.h"

#include <cmath>
#include <map>
#include <vector>

#include "base/format.h"
#include "files/file.h"
#include "files/safetensors.h"

namespace rondo::bench {

Status Workload::WriteModel(const std::filesystem::path& folder) const {
  std::map<Shape, std::vector<std::string>> names;
  names[{kOutputs, hidden}].emplace_back("head.weight");
  names[{kOutputs}].emplace_back("head.bias");
  for (int64_t layer = 0; layer < layers; ++layer) {
    names[{4 * hidden, layer == 0 ? inputs : hidden}].push_back(Format("weight_ih_l{}", layer));
    names[{4 * hidden, hidden}].push_back(Format("weight_hh_l{}", layer));
    for (const char* bias : {"ih", "hh"})
      names[{4 * hidden}].push_back(Format("bias_{}_l{}", bias, layer));
  }
  NamedTensors weights;
  for (const auto& [shape, own] : names) {
    RONDO_ASSIGN(const Tensor unit, load::RandomTensor(shape, DType::kF32));
    std::vector<float> values = unit.view().ToFloats();
    for (float& value : values) value /= std::sqrt(static_cast<float>(hidden));
    const Tensor scaled =
        Tensor::FromFloats(shape, values, ParsePrecision(precision).value_or(DType::kF32));
    for (const std::string& name : own) weights[name] = scaled;
  }
  std::filesystem::create_directory(folder);
  RONDO_TRY(WriteSafetensors(folder / Format("{}.safetensors", kModel), weights));
  return WriteFile(folder / Format("{}.json", kModel),
                   Format(R"({{"precision": "{}", "after": [{{"linear": "head"}}]}})", precision));
}

}  // namespace rondo::bench
