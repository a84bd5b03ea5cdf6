#include <algorithm>
#include <print>
#include <ranges>

#include "base/driver.h"
#include "base/version.h"
#include "client/cli/commands.h"

namespace rondo::cli {
namespace {

void ReportGpus(const Driver& driver) {
  std::println("driver:  runs CUDA up to {}.{}", driver.cuda_version / 1000,
               driver.cuda_version % 1000 / 10);
  for (const auto& [ordinal, gpu] : std::views::enumerate(driver.gpus)) {
    std::println("cuda:{}:  {}, compute capability {}.{}, {} MiB", ordinal, gpu.name,
                 gpu.capability / 10, gpu.capability % 10, gpu.memory_bytes >> 20);
    const Status fits = CheckCudaVariantFits(driver, gpu);
    if (!fits) std::println("         {}", fits.error().message);
  }
}

}  // namespace

Status Doctor(const Client& client, bool needs_server) {
  std::println("build:   {}", VersionLine());
  const Result<Driver> driver = QueryDriver();
  if (driver) {
    ReportGpus(*driver);
  } else {
    std::println("driver:  {}", driver.error().message);
  }
  const VariantSpec best = driver ? BestVariant(*driver, driver->gpus) : BestVariant({}, {});
  std::println("variant: {} fits this machine, as the image {}", best.name, best.Image());

  const Result<std::vector<v1::ModelInfo>> models = client.ListModels();
  if (needs_server) RONDO_TRY(models);
  if (models) {
    const auto served = std::ranges::count(*models, "", &v1::ModelInfo::refusal);
    std::println("server:  {} models served, {} refused", served, std::ssize(*models) - served);
  } else {
    std::println("server:  no answer at {} (--server names another, and TLS needs its flags)",
                 kDefaultAddress);
  }
  return {};
}

}  // namespace rondo::cli
