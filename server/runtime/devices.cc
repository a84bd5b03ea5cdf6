#include "server/runtime/devices.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <ranges>
#include <set>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/cgroup.h"

namespace rondo {
namespace {

// Longer than a caller on this host takes to answer a reply with its next request.
constexpr std::chrono::microseconds kSpinTime(300);
constexpr int kLeastProcessorsToSpin = 8;

// After a stall every stream has a message waiting. Those that find no room in the arena burden the
// device's thread just when it is behind.
constexpr int64_t kMostArenaBytes = 256 << 20,
                  kArenaShare = 128;  // The latter of the host's memory.

constexpr double kGpuStuckSeconds = 30;

struct Choice {
  int cpus = 0;
  std::set<int> gpus;
};

Status AddEveryGpu(Choice& choice) {
  RONDO_ASSIGN(const int count, cuda::CountDevices());
  for (int ordinal = 0; ordinal < count; ++ordinal) choice.gpus.insert(ordinal);
  return {};
}

Result<Choice> Parse(std::string_view list) {
  constexpr std::string_view kGpu = "cuda:";
  Choice choice;
  for (const auto part : std::views::split(list, ',')) {
    const std::string_view item(part);
    int ordinal = -1;
    if (item == "cpu") {
      ++choice.cpus;
    } else if (item == "cuda") {
      RONDO_TRY(AddEveryGpu(choice));
    } else if (item.starts_with(kGpu) &&
               std::from_chars(item.begin() + kGpu.size(), item.end(), ordinal).ptr == item.end() &&
               ordinal >= 0) {
      choice.gpus.insert(ordinal);
    } else {
      return Invalid("--devices has {}; it takes auto, or a list of cpu, cuda and cuda:N",
                     Quoted(item));
    }
  }
  if (list.empty()) return Invalid("--devices is empty; it takes auto, cpu, cuda or cuda:N");
  return choice;
}

Result<std::unique_ptr<Device>> StartGpu(int ordinal, const DeviceOptions& options) {
  cuda::Options gpu{.ordinal = ordinal, .kernels = options.gpu_kernels};
  gpu.arena_bytes = std::clamp(options.host_memory / kArenaShare, gpu.arena_bytes, kMostArenaBytes);
  if (options.memory_limit > 0) gpu.memory_limit = options.memory_limit;
  Device::Options each = options.each;
  each.name = Format("cuda:{}", ordinal);
  each.stuck_limit = Seconds(options.stuck_seconds.value_or(kGpuStuckSeconds));
  const int processors = cpu::AvailableThreads();
  each.reply_threads = std::clamp(processors / 3, each.reply_threads, 8);
  if (processors >= kLeastProcessorsToSpin) each.spin = kSpinTime;
  return Device::Start([&] { return cuda::Open(gpu); }, each).transform_error([&](Error error) {
    error.message = Format("{} does not open: {}", each.name, error.message);
    return error;
  });
}

Result<std::unique_ptr<Device>> StartCpu(int index, int count, const DeviceOptions& options) {
  const int64_t memory = HostMemoryLimit(options) / (options.memory_limit > 0 ? 1 : count);
  const cpu::Backend::Options cpu{std::max(HostThreads(options) / count, 1), memory};
  Device::Options each = options.each;
  each.name = count == 1 ? "cpu" : Format("cpu:{}", index);
  each.stuck_limit = Seconds(options.stuck_seconds.value_or(0));
  return Device::Start([&] { return std::make_unique<cpu::Backend>(cpu); }, each);
}

}  // namespace

int64_t AvailableMemory() {
  const auto host = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return static_cast<int64_t>(std::min(host, cpu::CgroupMemory().value_or(host)));
}

int64_t HostMemoryLimit(const DeviceOptions& options) {
  return options.memory_limit > 0 ? options.memory_limit : options.host_memory / 2;
}

int HostThreads(const DeviceOptions& options) {
  return options.cpu_threads > 0 ? options.cpu_threads : cpu::AvailableThreads();
}

Result<Devices> StartDevices(const DeviceOptions& options) {
  const bool automatic = options.list == "auto";
  Devices devices;
  Choice choice;
  if (!automatic) {
    RONDO_ASSIGN(choice, Parse(options.list));
  } else if (const Status found = AddEveryGpu(choice); !found) {
    devices.notes.push_back(found.error().message);
  }
  for (const int ordinal : choice.gpus) {
    Result<std::unique_ptr<Device>> gpu = StartGpu(ordinal, options);
    if (!gpu && automatic) {
      devices.notes.push_back(gpu.error().message);
      continue;
    }
    RONDO_ASSIGN(devices.chosen.emplace_back(), std::move(gpu));
  }
  if (automatic && devices.chosen.empty()) choice.cpus = 1;
  for (int index = 0; index < choice.cpus; ++index) {
    RONDO_ASSIGN(devices.chosen.emplace_back(), StartCpu(index, choice.cpus, options));
  }
  if (choice.cpus == 0) {
    RONDO_ASSIGN(devices.fallback, StartCpu(0, 1, options));
  }
  return devices;
}

}  // namespace rondo
