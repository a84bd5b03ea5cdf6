// Starts the devices that an operator asks for.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cuda/backend.h"
#include "server/runtime/device.h"

namespace rondo {

// The host's, or this process's cgroup's where that has less.
int64_t AvailableMemory();

struct DeviceOptions {
  // "auto", or a list of "cpu", "cuda" (every GPU) and "cuda:N" with commas between.
  std::string list = "auto";
  int cpu_threads = 0;  // For all CPU devices together. Zero for one on each processor.
  int64_t host_memory = AvailableMemory();  // For the whole process.
  int64_t memory_limit = 0;  // For each device. Zero for half of that, or all of a GPU's.
  cuda::Kernels gpu_kernels = cuda::Kernels::kAuto;
  // By default a GPU has a limit. A CPU has none, since a busy host can hold any thread up.
  std::optional<double> stuck_seconds;
  Device::Options each;  // But for the name and the limit above.
};

struct Devices {
  std::vector<std::unique_ptr<Device>> chosen;
  // The CPU, where none of the chosen is one: for the stacks that no GPU kernel serves.
  std::unique_ptr<Device> fallback;
  // Why "auto" passed over a GPU.
  std::vector<std::string> notes;
};

// What the options give to work on the CPU.
int64_t HostMemoryLimit(const DeviceOptions& options);
int HostThreads(const DeviceOptions& options);

Result<Devices> StartDevices(const DeviceOptions& options);

}  // namespace rondo
