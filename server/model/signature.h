// What callers see of a model: its tensors by name, and what a sequence carries between steps.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "server/model/port.h"

namespace rondo {

// A tensor that the server holds for each sequence, in the shape that it has for one.
struct StatePort : Port {
  enum class Kind : uint8_t {
    kCarried,  // Each step takes what the last one gave.
    kHeld,     // A caller sets it when the sequence begins, and it stays.
    kOverlap,  // The last values of the only input. It has no name.
  };

  Kind kind = Kind::kCarried;
  std::optional<size_t> batch_axis;  // It grows with the batch of a call that is in no sequence.
  std::vector<double> first;         // Its leading values before the first step. The rest are zero.
  std::string output;                // Of a graph's carried state: its next value's name.
};

// The widths of its first input, with any overlap, that a well-known file was trained for.
struct TrainedWidths {
  struct Width {
    int64_t values = 0;
    std::map<std::string, double> inputs;  // The values that other inputs have with it.
  };

  std::vector<Width> widths;
  std::string explanation;  // Ends an error: what the file is, what it needs, and the remedy.
};

// A graph's file takes the inputs and then the carried and held states. It gives the outputs and
// then the next carried states.
struct Signature {
  struct Axis {
    size_t input = 0, axis = 0;
  };

  // How many values along the last axis of the only input go before the next step's too.
  int64_t overlap() const;
  // The states as a server stores them, floats in f32 and integers in i64, for such a batch.
  std::vector<Port> StoredStates(int64_t batch = 1) const;
  // The shape in which a graph's first input has so many values. Its last open size makes them up.
  std::optional<Shape> StepShape(int64_t width) const;

  // As callers send and get them by name: without the states and the overlap.
  std::vector<Port> inputs, outputs;
  std::vector<StatePort> states;   // By kind.
  std::optional<Axis> batch_axis;  // Where a call shows its batch, if that matters to the states.
  std::string first_state;         // Of one sequence, as it is stored. Empty where all is zero.

  // The widths of a floating-point x, and of y. Zero where a graph leaves them open.
  int64_t input_size = 0, output_size = 0;
  bool last_step = false;  // Whether y has one row for a sequence, and not one for each step.

  // The values of the only input in each step, where a sequence's chunks are cut and joined to
  // that.
  int64_t frame = 0;
  std::optional<TrainedWidths> trained;
  // Of a well-known file for audio: the rate that it was trained for, and the samples by which its
  // outputs lag.
  int64_t sample_rate = 0, delay = 0;
};

// What snapshots rely on. It follows from a model's files alone, and so never changes.
struct Identity {
  std::string hash;            // Of what the model computes, in hexadecimal.
  std::vector<Port> snapshot;  // The tensors of a sequence's state.
};

// The shape in which the overlap goes before an input of that shape.
Result<Shape> OverlapShape(const Signature& signature, Shape input, int64_t batch);

// That a graph's output of that shape can be that state's next value.
Status CheckNextState(const Port& state, const Shape& next);

// Of tensors with those types and fixed shapes, one after another.
int64_t BytesOf(const Port& port);
int64_t BytesOf(const std::vector<Port>& ports);

}  // namespace rondo
