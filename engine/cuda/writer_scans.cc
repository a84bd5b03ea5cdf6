// A scan. Each thread takes an element through all passes, and holds what it carries in registers.
// The threads meet only before the scan and after it.
#include <algorithm>
#include <map>

#include "engine/cuda/writer.h"

namespace rondo::engine::cuda {
namespace {

using Kind = Instruction::Kind;

// A thread loads the operands of several passes before it computes the first, since so many loads
// have to be under way to fill the memory's bandwidth.
constexpr int64_t kLoadsAhead = 32, kMostPassesAhead = 16;

// The text of a scan, by where it runs.
struct ScanText {
  std::string before, arrays, loads, values, stores, after;
};

}  // namespace

void Writer::WriteScan(const LoopStep& loop, size_t depth) {
  const auto& map = std::get<MapStep>(loop.body[0].work);
  const auto moves = [&](const Instruction& own) {
    return own.has_access() &&
           (own.access.per_pass.size() > depth || plan_.storages[own.access.storage].moves);
  };
  int64_t moving_loads = 0;
  std::map<Access, size_t> carried;  // The last store to each place that stays.
  for (size_t at = 0; at < map.code.size(); ++at) {
    const Instruction& own = map.code[at];
    if (own.kind == Kind::kLoad && moves(own)) ++moving_loads;
    if (own.kind == Kind::kStore && !moves(own)) carried[own.access] = at;
  }
  const int64_t ahead =
      std::clamp<int64_t>(kLoadsAhead / std::max<int64_t>(moving_loads, 1), 2, kMostPassesAhead);

  ScanText text;
  for (const auto& [access, at] : carried) {
    text.before += Format("{} held{} = 0;\n", TypeOf(access), at);
    text.stores += Format("held{} = v{};\n", at, map.code[at].operands[0]);
    text.after += Format("{} = held{};\n", Expression(map.code[at]), at);
  }
  for (size_t at = 0; at < map.code.size(); ++at) {
    const Instruction& own = map.code[at];
    if (own.kind == Kind::kStore) {
      if (moves(own)) text.stores += Format("{} = v{};\n", Expression(own), own.operands[0]);
      continue;
    }
    std::string value = Expression(own);
    if (moves(own)) {
      text.arrays += Format("{} ahead{}[{}];\n", NameOf(own.type), at, ahead);
      text.loads += Format("ahead{}[at] = {};\n", at, value);
      value = Format("ahead{}[at]", at);
    } else if (own.kind == Kind::kLoad) {
      const bool is_carried = carried.contains(own.access);
      const size_t name = is_carried ? carried[own.access] : at;
      text.before += Format("{} held{} = {};\n", is_carried ? "" : NameOf(own.type), name, value);
      value = Format("held{}", name);
    }
    text.values += Format("const {} v{} = {};\n", NameOf(own.type), at, value);
  }

  const std::string each = Format("#pragma unroll\nfor (int at = 0; at < {}; ++at) {{", ahead);
  Line("__syncthreads();\nconst int count = {};", CountOf(loop));
  ForItems(map.size);
  Line("{}#pragma unroll 1\nfor (int base = 0; base < count; base += {}) {{", text.before, ahead);
  Line("{}{}\nconst int pass{} = min(base + at, count - 1);\n{}}}", text.arrays, each, depth,
       text.loads);
  Line("{0}\nif (const int pass{1} = base + at; pass{1} < count) {{\n{2}{3}}}\n}}\n}}", each, depth,
       text.values, text.stores);
  Line("{}}}\n__syncthreads();", text.after);
}

}  // namespace rondo::engine::cuda
