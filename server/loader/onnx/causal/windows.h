// Moves along time: the places that a step holds, and the states that keep earlier ones.
//
// Each `x` is of the kind Steps.
#pragma once

#include <cstdint>

#include "server/loader/onnx/causal/writer.h"

namespace rondo::onnx::causal {

// Throws a message that names its own node.
struct Blamed {
  Error error;
};

// Blames the node that keeps x from being known in time.
[[noreturn]] void RefuseLate(const Steps& time);

// That of an x whose axis of time holds nothing else.
const Steps& PlainTime(const Fact& x);

// The step's tensor, which has those places, as a value along time. It drops those not known.
Fact AlongTime(Writer& writer, Fact tensor, Steps time);

// At step t, the places from t + first to t + last, where x has the last.
Fact Places(Writer& writer, const Fact& x, int64_t first, int64_t last);
// The same value, with no place newer than that.
Fact Narrow(Writer& writer, const Fact& x, int64_t newest);

// Each takes a negative count to cut places off. `fill` is the same at every step, and has one
// place or `count`.
Fact PadFront(Writer& writer, const Fact& x, int64_t count, const Fact& fill);
// What is put behind the end is never known.
Fact PadBack(Writer& writer, Fact x, int64_t count);

// The places from `first` up to `end`, which are Fixed.
Fact FirstPlaces(Writer& writer, const Fact& x, int64_t first, int64_t end);
// Those of the kind Last.
Fact LastPlaces(Writer& writer, const Fact& x, int64_t count);

// A state's value, or at the first step `first`.
Fact StartingFrom(Writer& writer, const Fact& state, const Fact& first);
// A boolean that is false for so many steps, and then true.
Fact HasHadSteps(Writer& writer, int64_t count);

}  // namespace rondo::onnx::causal
