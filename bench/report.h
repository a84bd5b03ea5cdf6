// What a benchmark found, for people and as CSV.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bench/shapes.h"

namespace rondo::bench {

struct Timing {
  double microseconds = 0;
  std::string misses;         // Of the bounds. A timing with any does not count.
  int64_t working_bytes = 0;  // Beyond the weights, the inputs, the outputs and their gradients.
};

struct Row {
  Shape shape;
  std::string kernel;
  Timing rondo;
  std::map<std::string, Timing> peers;  // One at least meets the bounds.
  // Further columns of the CSV, by name. Every row has the same.
  std::vector<std::pair<std::string, std::string>> extras;
};

double Median(std::vector<double> values);

// The fastest peer, or the fastest of those that meet the bounds.
const std::pair<const std::string, Timing>& Fastest(const Row& row, bool valid);
double SpeedUp(const Row& row);

// "forward", or "train" for forward and every gradient.
std::string_view Name(Pass pass);

std::string Heading();
std::string Line(const Row& row, double share);  // Of cuBLAS's best rate.
// For each cell, type, pass and length, the geometric mean and the least of the speed-ups.
std::string Summary(std::span<const Row> rows);
// The same for named groups of speed-ups.
std::string Summary(const std::map<std::string, std::vector<double>>& groups);
std::string Csv(std::span<const Row> rows);

}  // namespace rondo::bench
