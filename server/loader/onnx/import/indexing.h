// Indices into flattened tensors, which gathering and scattering share.
#pragma once

#include <cstdint>
#include <optional>

#include "server/loader/onnx/import/emitter.h"

namespace rondo::onnx::lowering {

// For each of `indices`, the place in a flat tensor of that shape which lies at that index along
// `axis`, and at the index's own place along the other axes. An index outside its axis is a fault.
Value ElementPlaces(Emitter& b, const Shape& shape, const Value& indices, int64_t axis);

// The same for tuples, which are the last axis of `indices`. Each names a place among the first
// axes of `shape`, after `batch` axes that the two share. The result has one place for each tuple.
Value TuplePlaces(Emitter& b, const Shape& shape, const Value& indices, int64_t batch);

// How a scatter combines an element with its updates. Without one, the last update is kept.
using Combination = std::optional<Reduction>;

// Puts `updates` [batch, count, width] into `data` [batch, rows, width], in the rows that `places`
// [batch, count] name. Those are not negative, and lie within `rows`.
Value ScatterRows(Emitter& b, const Value& data, const Value& places, const Value& updates,
                  Combination combination);

}  // namespace rondo::onnx::lowering
