#include <unistd.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <print>

#include "bench/flags.h"
#include "bench/gpu.h"
#include "files/file.h"

namespace rondo::bench {
namespace {

// The shapes of docs/performance/gpu-kernels.md's main table.
std::vector<Shape> Table() {
  std::vector<Shape> shapes;
  Grid().AddTo(shapes);
  Grid{.cells = {Cell::kGru},
       .hidden_sizes = {128, 256, 512, 1024},
       .types = {DType::kF16, DType::kF32},
       .batches = {1, 32}}
      .AddTo(shapes);
  Grid{.hidden_sizes = {384, 512, 1024},
       .steps = {64},
       .types = {DType::kF16, DType::kI8},
       .batches = {512, 2048}}
      .AddTo(shapes);
  Grid{.hidden_sizes = {256},
       .steps = {1},
       .passes = {Pass::kForward},
       .types = {DType::kF16},
       .batches = {1, 256, 4096}}
      .AddTo(shapes);
  Grid{.cells = {Cell::kLstm, Cell::kGru, Cell::kRnnTanh},
       .hidden_sizes = {2560},
       .steps = {50},
       .passes = {Pass::kForward},
       .types = {DType::kF16},
       .batches = {4, 32}}
      .AddTo(shapes);
  return shapes;
}

Status Run(std::span<const Shape> shapes, const Settings& settings, const std::string& csv) {
  RONDO_ASSIGN(const std::vector<Row> rows, MeasureOnGpu(shapes, settings));
  std::print("{}", Summary(rows));
  return csv.empty() ? Status() : WriteFile(csv, Csv(rows));
}

CLI::App* AddGpuGridFlags(CLI::App& gpu, Grid& grid) {
  CLI::App* flags = gpu.add_option_group(
      "Shapes", "With any of these, each combination is timed in place of the table");
  AddGridFlags(*flags, grid, std::array{Cell::kLstm, Cell::kGru, Cell::kRnnTanh});
  flags->add_option("--layers", grid.layers)->check(CLI::Range(1, 64));
  flags->add_option("--directions", grid.directions)->check(CLI::Range(1, 2));
  flags->add_flag("--ragged", grid.ragged, "Spread the lengths evenly up to --steps");
  return flags;
}

// It is a program of its own, which builds without CUDA.
int RunServe(char** arguments) {
  const auto program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("bench-serve");
  execv(program.c_str(), arguments);
  std::println(stderr, "bench: cannot run {}; in a checkout, use ./dev bench serve",
               program.string());
  return 1;
}

int Main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "serve") return RunServe(argv + 1);
  CLI::App app("Rondo's benchmarks", "bench");
  CLI::App& gpu = *app.require_subcommand(1)->add_subcommand("gpu", "Time Rondo against cuDNN");
  app.add_subcommand("serve", "Measure live streams through a real server");
  Grid grid;
  Settings settings;
  std::string csv;
  gpu.add_option("--csv", csv, "Write one row for each shape");
  gpu.add_option("--repeats", settings.repeats)->check(CLI::PositiveNumber);
  gpu.add_flag("--portable", settings.portable, "Run as on other GPUs than Hopper");
  gpu.add_flag("--peer-states", settings.peer_states,
               "Have cuDNN read a first state and write a last one in its forward pass");
  gpu.add_option("--plans", settings.plans,
                 "Time this many of the planner's best plans, unchecked and without cuDNN");
  const CLI::App* grid_flags = AddGpuGridFlags(gpu, grid);
  CLI11_PARSE(app, argc, argv);
  std::vector<Shape> shapes;
  grid_flags->count_all() > 0 ? grid.AddTo(shapes) : void(shapes = Table());
  const Status status = Run(shapes, settings, csv);
  if (!status) std::println(stderr, "bench: {}", status.error().message);
  return status ? 0 : 1;
}

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) { return rondo::bench::Main(argc, argv); }
