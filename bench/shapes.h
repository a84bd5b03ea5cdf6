// What a benchmark times.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/spec.h"
#include "kernels/testing/problem.h"

namespace rondo::bench {

struct Shape {
  StackSpec spec;
  int64_t batch = 0;
  int64_t steps = 0;
  bool ragged = false;
  Pass pass = Pass::kForward;
  int threads = 1;
};

// Every combination of these is timed.
struct Grid {
  std::vector<Cell> cells = {Cell::kLstm};
  std::vector<int64_t> hidden_sizes = {64, 128, 256, 512, 1024};
  std::vector<int64_t> steps = {256};
  std::vector<Pass> passes = {Pass::kForward, Pass::kBackward};
  std::vector<DType> types = {DType::kF16, DType::kBF16, DType::kF32};
  std::vector<int64_t> batches = {1, 32, 128};
  int64_t layers = 1;
  int64_t directions = 1;
  bool ragged = false;
  int threads = 1;

  void AddTo(std::vector<Shape>& shapes) const;
};

// Of the products alone. Training has two more for each of the forward pass.
double MultiplyAdds(const Shape& shape, int64_t tokens);

// The runs of shapes that one problem serves, in every type, batch and pass.
std::vector<std::span<const Shape>> GroupByProblem(std::span<const Shape> shapes);

// A batch repeats a few random sequences, so that the reference can check every row. Their count
// shares no factor with any tile.
testing::Problem RandomProblem(const Shape& shape, int64_t sequences = 7);

// Gives the problem the shape's type and batch.
void Fit(testing::Problem& problem, const Shape& shape);

}  // namespace rondo::bench
