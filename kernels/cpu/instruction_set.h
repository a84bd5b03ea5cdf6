// The vector kernels, compiled once for each instruction set. All matrices are f32. Any thread may
// call them.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "kernels/cpu/panels.h"
#include "kernels/matrix.h"
#include "kernels/spec.h"

namespace rondo::cpu {

// to = a b + addend, for the columns of `b` from `first_column` on, which begins a panel.
struct Product {
  Matrix a;  // For int8 panels, as `quantize` leaves it.
  const Panels& b;
  int64_t first_column = 0;
  Matrix addend;  // Nothing, `to` itself, or a repeated row. Nothing else overlaps `to`.
  Matrix to;
  bool transpose_a = false;  // For f32 panels only.
  // Panels like `b`, whose same columns come next. They are fetched into the cache meanwhile.
  const Panels* next = nullptr;
};

// What a step keeps of each unit. Slots hold the gates in order, and then:
//
//   LSTM               slot 4: the new c
//   GRU                slot 3: the recurrent product for n, with its bias
//   reset-before GRU   slot 3: r * h
struct Slots {
  Matrix first;
  int64_t spacing = 0;  // Elements from one slot to the next.
};

constexpr int CountSlots(Cell cell) { return Gates(cell) + (Gates(cell) > 1 ? 1 : 0); }

// Some units of some sequences at one step. All matrices have the same shape.
struct ForwardBlock {
  Slots slots;     // The gates come as sums of products, and are left activated.
  Matrix carried;  // An LSTM's c, advanced in place; a GRU's h from before the step.
  Matrix hidden;   // Written: the new h, before any projection.
};

struct BackwardBlock {
  // Each gate is replaced by the gradient of its sum, and so is a GRU's slot 3.
  Slots slots;
  Matrix carried;  // An LSTM's c or a GRU's h from before the step; a plain RNN's h from after it.
  Matrix dy;       // Added to `dhidden` first, where given.
  Matrix dhidden;  // Left with what reaches the old h directly, which is zero but for a GRU.
  Matrix dc;       // Taken back in place.
};

struct InstructionSet {
  std::string name;     // Highway's, in lower case: "avx2", "avx3_zen4", "neon".
  int64_t panel_width;  // Two vectors.

  void (*multiply)(const Product& product);
  // Rounds each row to bytes, at a scale of its own. `to` has QuantizedWords columns. A row that
  // is not finite gets a scale of NaN.
  void (*quantize)(const Matrix& from, const Matrix& to);
  // Copies `from` into f32 panels, as their rows from `first_row` on.
  void (*pack)(const Matrix& from, const Panels& to, int64_t first_row);
  // Adds the sum of the rows of `from` to the only row of `to`.
  void (*sum_rows)(const Matrix& from, const Matrix& to);

  void (*advance)(Cell cell, const ForwardBlock& block);
  void (*retreat)(Cell cell, const BackwardBlock& block);
  // A reset-before GRU needs a product between its gates. `reset` comes before that product and
  // `advance`. `reset_backward` comes after `retreat`, with the gradient of r * h as `dy`.
  void (*reset)(const ForwardBlock& block);
  void (*reset_backward)(const BackwardBlock& block);

  void (*activate)(Activation activation, const Matrix& values);
  void (*activate_backward)(Activation activation, const Matrix& y, const Matrix& gradient);

  // Does nothing but independent multiply-adds, about `count` of them, and returns how many.
  int64_t (*spin)(int64_t count);
};

// Those that this processor has, the best first.
std::span<const InstructionSet> InstructionSets();

}  // namespace rondo::cpu
