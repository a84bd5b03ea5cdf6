#include "server/storage.h"

#include <spdlog/spdlog.h>

#include <functional>

#include "base/text.h"
#include "server/loader/checkpoints.h"
#include "server/loader/publish.h"

namespace rondo {

Result<Storage> OpenStorage(const ServerOptions& options, const Runtime& runtime,
                            Reloader& reloader) {
  std::error_code error;
  if (!options.checkpoints.empty()) std::filesystem::create_directories(options.checkpoints, error);
  if (error) {
    return Invalid("cannot make the folder {}: {} (--checkpoints)",
                   JsonString(options.checkpoints.native()), error.message());
  }
  const auto publish = [&](const Trainer& trainer, bool force) -> Result<int64_t> {
    if (!options.allow_publishing) {
      return Fail(Code::kFailedPrecondition,
                  "publishing is off; start the server with --allow-publishing");
    }
    RONDO_ASSIGN(const NamedTensors weights, trainer.Weights());
    const int64_t highest = runtime.catalog()[trainer.model().name].highest_version;
    RONDO_ASSIGN(const Published published,
                 PublishVersion(options.models, {trainer.model(), weights, trainer.state().origin,
                                                 highest, force, reloader.limits()}));
    const int64_t version = published.version;
    RONDO_ASSIGN(const std::vector<std::string> problems, reloader.Reload());
    if (!published.is_wanted) {
      spdlog::info(R"(model {} version {} is written; to serve it, add it to "versions")",
                   trainer.model().name, version);
      return version;
    }
    const std::vector served = runtime.EntryOf(trainer.model().name).versions();
    if (!served.empty() && served.front()->model->version >= version) return version;
    return Fail(Code::kFailedPrecondition, "version {} is written, but not served: {}", version,
                Join(problems, "; "));
  };
  const auto write = [&](std::string_view caller, std::string_view name,
                         const TrainerState& state) {
    return WriteCheckpoint(options.checkpoints, caller, name, state).transform([&] {
      spdlog::info("checkpoint {} has a trainer of model {} at step {}", name, state.model,
                   state.steps);
    });
  };
  return Storage{.reload = [&] { return reloader.Reload(); },
                 .read_checkpoint = std::bind_front(ReadCheckpoint, options.checkpoints),
                 .write_checkpoint = write,
                 .publish = publish};
}

}  // namespace rondo
