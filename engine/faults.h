// Whether a compiled graph can fail for one row.
#pragma once

namespace rondo::engine {

struct Compiled;

// Whether any value makes it fail, as an index that is out of range does.
bool HasFaults(const Compiled& compiled);

}  // namespace rondo::engine
