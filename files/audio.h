// Audio files, a block at a time, through libsndfile. Samples are floats with a full scale of 1,
// and the channels take turns.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "files/new_file.h"

struct sf_private_tag;

namespace rondo {

struct AudioFormat {
  static constexpr int kInt16 = 2, kFloat = 6;

  int64_t rate = 0, channels = 1;
  std::optional<int64_t> length;  // Each channel's samples, where the file says.
  int encoding = kFloat;          // libsndfile's container and sample format.
};

// Whether an AudioWriter takes a name with that ending, such as ".wav".
bool IsAudioEnding(std::string_view ending);

struct CloseAudio {
  void operator()(sf_private_tag* file) const;
};

class AudioReader {
 public:
  static Result<AudioReader> Open(const std::filesystem::path& path);

  const AudioFormat& format() const { return format_; }
  // Whether its header promises more than it has, as that of a file which was cut short does.
  bool IsShorterThanStated() const;
  // The next so many samples of each channel. Only the file's end gives fewer.
  Result<std::vector<float>> Read(int64_t count);

 private:
  AudioReader() = default;

  std::filesystem::path path_;
  std::unique_ptr<sf_private_tag, CloseAudio> file_;
  AudioFormat format_;
  int64_t position_ = 0;
};

class AudioWriter {
 public:
  // The container follows the file's ending, and the samples are the nearest to `like` that it
  // holds. The file outlives the writer.
  static Result<std::unique_ptr<AudioWriter>> Open(NewFile& file, const AudioFormat& like);

  // Rounds to nearest, and clips unless the file holds floats.
  Status Write(std::span<const float> samples);
  // Before the file is committed.
  Status Finish();

 private:
  explicit AudioWriter(NewFile& target) : target_(target) {}

  int64_t Seek(int64_t offset, int whence);
  int64_t WriteBytes(const void* bytes, int64_t count);

  NewFile& target_;
  Status written_;  // libsndfile loses the errors of its last writes.
  int encoding_ = 0;
  std::unique_ptr<sf_private_tag, CloseAudio> file_;
};

}  // namespace rondo
