// The models and the loads of the serving benchmark.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/result.h"
#include "client/load/load.h"

namespace rondo::bench {

inline constexpr const char* kModel = "lstm";
inline constexpr int64_t kMostInMessage = 256;

// An LSTM with a linear head, and how its sequences are fed.
struct Workload {
  static constexpr int64_t kOutputs = 32;

  // Writes its files, with random weights, into a new folder.
  Status WriteModel(const std::filesystem::path& folder) const;

  std::string precision;
  int64_t layers = 0, hidden = 0, inputs = 0;
  load::Seconds interval{}, p99_limit{};
  int64_t snapshot_steps = 0;
};

// What answers a load, and through what.
enum class Route : uint8_t { kGrpc, kShared, kEcho };

struct LoadKind {
  std::string_view name;
  std::string_view figure;  // The name of its capacity.
  Route route = Route::kGrpc;
  bool single = false;  // One sequence to a call, in place of full messages.
  bool large = false;
};

inline constexpr LoadKind kFullLoad = {"full", "capacity"};
inline constexpr LoadKind kSharedLoad = {"shared", "capacity_shared", Route::kShared};
inline constexpr LoadKind kLargeLoad = {.name = "large", .figure = "capacity", .large = true};
inline constexpr std::array kLoadKinds = {
    kFullLoad,
    LoadKind{"full_echo", "echo_capacity_full", Route::kEcho},
    kSharedLoad,
    LoadKind{.name = "single", .figure = "capacity_single", .single = true},
    LoadKind{"single_echo", "echo_capacity", Route::kEcho, true},
    kLargeLoad,
    LoadKind{"large_shared", "capacity_shared", Route::kShared, false, true}};

}  // namespace rondo::bench
