// Loads the version that a snapshot is of, where the server no longer has it and the folder does.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "server/loader/repository.h"
#include "server/runtime/runtime.h"
#include "server/telemetry/metrics.h"

namespace rondo {

// Any thread may call it. Its own thread reads one file at a time, for each request in turn, so a
// long search holds up a short one by a few files. A version goes with its last sequence. The
// runtime and the metrics outlive it.
class VersionSearch {
 public:
  struct Options {
    std::filesystem::path folder;
    LoadLimits limits;
    int64_t max_versions = 0;  // For one model at once, and as many under snapshots' configs.
  };

  VersionSearch(Runtime& runtime, Metrics& metrics, Options options);

  // Returns at once. A request that still waits when this is destroyed is never answered.
  void Submit(VersionRequest request);

 private:
  struct Candidate {
    struct Source {
      VersionFiles files;
      std::string config_digest;  // Where the snapshot's config takes the place of the files'.

      auto operator<=>(const Source&) const = default;
    };

    int64_t number = 0;
    Source source;
  };

  // What a candidate has turned out to be.
  struct Seen {
    std::string hash;
    int64_t frame = 0;
  };

  struct Search {
    VersionRequest request;
    std::string stamp;  // Empty until it has looked at the folder.
    std::deque<Candidate> untried;
    std::optional<Error> shortage;  // Where the snapshot's own version was too large to look at.
  };

  // What it knows of one model.
  struct Known {
    std::string stamp;
    std::map<Candidate::Source, Seen> seen;  // Under that stamp.
    std::vector<std::weak_ptr<const Version>> loaded;
  };

  using Found = Result<std::shared_ptr<const Version>>;

  void Serve(const std::stop_token& stop);
  // Absent where the search goes on.
  std::optional<Found> Advance(Search& search);
  void ListCandidates(Search& search);
  // For the snapshot of a pipeline, which lists all that that is made of.
  Found Recompose(const VersionRequest& request, const Snapshot& wanted);
  Found Place(Model model, Known& known);

  Runtime& runtime_;
  Metrics& metrics_;
  const Options options_;
  std::map<std::string, Known> known_;  // The thread's alone.
  std::mutex mutex_;                    // Guards the one below.
  std::deque<Search> searches_;
  std::condition_variable_any submitted_;
  std::jthread thread_;
};

}  // namespace rondo
