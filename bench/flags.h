// The flags that choose a benchmark's shapes.
#pragma once

#include <CLI/CLI.hpp>
#include <array>
#include <map>
#include <span>
#include <string>

#include "bench/report.h"
#include "bench/shapes.h"
#include "kernels/accuracy.h"

namespace rondo::bench {

template <typename Values>
CLI::Validator ByName(const Values& values) {
  std::map<std::string, typename Values::value_type> names;
  for (const auto value : values) {
    if constexpr (std::is_same_v<typename Values::value_type, DType>) {
      names.emplace(NameOfPrecision(value), value);
    } else {
      names.emplace(Name(value), value);
    }
  }
  return CLI::CheckedTransformer(names);
}

inline void AddGridFlags(CLI::App& flags, Grid& grid, std::span<const Cell> cells) {
  flags.option_defaults()->delimiter(',');
  flags.add_option("--cell", grid.cells)->transform(ByName(cells));
  flags.add_option("--dtype", grid.types)
      ->transform(ByName(std::array{DType::kF32, DType::kF16, DType::kBF16, DType::kI8}));
  flags.add_option("--pass", grid.passes)
      ->transform(ByName(std::array{Pass::kForward, Pass::kBackward}));
  flags.add_option("--hidden", grid.hidden_sizes)->check(CLI::Range(1, 8192));
  flags.add_option("--batch", grid.batches)->check(CLI::Range(1, 16384));
  flags.add_option("--steps", grid.steps)->check(CLI::Range(1, 65535));
}

}  // namespace rondo::bench
