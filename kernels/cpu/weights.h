// One layer's weights, packed for both passes.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/backend.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/resumable.h"

namespace rondo::cpu {

// Matrices have the layer's precision, but f32 for f16. Those that the layer lacks are empty, and
// an int8 layer has no backward pass.
struct PackedLayer {
  // An operation of `backend`, which fills in all but the spec.
  Resumable Pack(rondo::Backend& backend, int64_t panel_width, const LayerWeights& weights);

  bool projected() const { return spec.projection_size > 0; }
  bool quantized() const { return spec.precision == DType::kI8; }
  // The units of all gates but a GRU's n, which the reset gate touches.
  int64_t plain_gates() const {
    return (IsGru(spec.cell) ? 2 : Gates(spec.cell)) * spec.hidden_size;
  }

  // The tape has a row for each token: the cell's slots, and with a projection its input and the
  // gradient of its output.
  Matrix Tape(void* tape, int64_t tokens) const;
  Matrix Slot(const Matrix& tape, int slot) const {
    return tape.Columns(slot * spec.hidden_size, spec.hidden_size);
  }
  Matrix Unprojected(const Matrix& tape) const { return Slot(tape, CountSlots(spec.cell)); }
  Matrix ProjectedGradient(const Matrix& tape) const {
    return tape.Columns(tape.columns - spec.projection_size, spec.projection_size);
  }

  LayerSpec spec;

  // Forward, for each gate.
  std::array<Panels, 4> input, recurrent;
  Panels projection;
  // A row of the tape's slots, repeated. Each gate has the sum of its two biases, but a GRU's n.
  Matrix biases;

  // Backward: the transposes, with the gates side by side.
  Panels input_back, plain_back, candidate_back, projection_back;

  Buffer memory;
};

}  // namespace rondo::cpu
