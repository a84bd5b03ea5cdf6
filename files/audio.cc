#include "files/audio.h"

#include <fcntl.h>
#include <sndfile.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>

#include "base/text.h"
#include "files/ending.h"

namespace rondo {
namespace {

struct Container {
  std::string_view ending;
  int format = 0;
  int codec = 0;  // Where it holds no plain samples.
};

constexpr auto kContainers =
    std::to_array<Container>({{".wav", SF_FORMAT_WAV},
                              {".flac", SF_FORMAT_FLAC},
                              {".ogg", SF_FORMAT_OGG, SF_FORMAT_VORBIS},
                              {".oga", SF_FORMAT_OGG, SF_FORMAT_VORBIS},
                              {".opus", SF_FORMAT_OGG, SF_FORMAT_OPUS},
                              {".mp3", SF_FORMAT_MPEG, SF_FORMAT_MPEG_LAYER_III},
                              {".aiff", SF_FORMAT_AIFF},
                              {".aif", SF_FORMAT_AIFF},
                              {".au", SF_FORMAT_AU},
                              {".caf", SF_FORMAT_CAF},
                              {".w64", SF_FORMAT_W64},
                              {".rf64", SF_FORMAT_RF64}});

constexpr int64_t kMostWavBytes = (int64_t{1} << 32) - (1 << 16);

int ContainerOf(int encoding) { return encoding & SF_FORMAT_TYPEMASK; }
int SamplesOf(int encoding) { return encoding & SF_FORMAT_SUBMASK; }

bool IsWav(int encoding) {
  return ContainerOf(encoding) == SF_FORMAT_WAV || ContainerOf(encoding) == SF_FORMAT_WAVEX;
}

bool HoldsFloats(int encoding) {
  return SamplesOf(encoding) == SF_FORMAT_FLOAT || SamplesOf(encoding) == SF_FORMAT_DOUBLE;
}

bool IsPerceptual(int encoding) {
  const int samples = SamplesOf(encoding);
  return samples == SF_FORMAT_VORBIS || samples == SF_FORMAT_OPUS ||
         (samples >= SF_FORMAT_MPEG_LAYER_I && samples <= SF_FORMAT_MPEG_LAYER_III);
}

int BitsOf(int encoding) {
  switch (SamplesOf(encoding)) {
    case SF_FORMAT_PCM_S8:
    case SF_FORMAT_PCM_U8:
      return 8;
    case SF_FORMAT_ALAC_20:
      return 20;
    case SF_FORMAT_PCM_24:
    case SF_FORMAT_ALAC_24:
      return 24;
    case SF_FORMAT_PCM_32:
    case SF_FORMAT_ALAC_32:
    case SF_FORMAT_FLOAT:
      return 32;
    case SF_FORMAT_DOUBLE:
      return 64;
    default:
      return 16;
  }
}

SF_INFO InfoFor(const Container& container, const AudioFormat& like) {
  SF_INFO info{.samplerate = static_cast<int>(like.rate),
               .channels = static_cast<int>(like.channels)};
  if (container.codec != 0) {
    const bool stays_opus =
        container.format == SF_FORMAT_OGG && SamplesOf(like.encoding) == SF_FORMAT_OPUS;
    info.format = container.format | (stays_opus ? SF_FORMAT_OPUS : container.codec);
    return info;
  }
  int format = container.format;
  if (IsWav(format) && IsWav(like.encoding)) format = ContainerOf(like.encoding);
  const int bits = BitsOf(like.encoding);
  if (IsWav(format) && like.length.value_or(0) > kMostWavBytes / like.channels / (bits / 8))
    format = SF_FORMAT_RF64;
  info.format = format | SamplesOf(like.encoding);
  if (IsPerceptual(like.encoding) || sf_format_check(&info) == 0)
    info.format = format | (bits > 16 ? SF_FORMAT_PCM_24 : SF_FORMAT_PCM_16);
  return info;
}

// In the high bits of T. libsndfile's own conversion scales by 32767 where it reads by 32768.
template <typename T>
std::vector<T> Quantize(std::span<const float> samples, int bits) {
  const double scale = std::ldexp(1, bits - 1), step = std::ldexp(1, int{8 * sizeof(T)} - bits);
  std::vector<T> whole(samples.size());
  std::ranges::transform(samples, whole.begin(), [&](float sample) {
    return static_cast<T>(std::clamp(std::nearbyint(sample * scale), -scale, scale - 1) * step);
  });
  return whole;
}

bool IsFinite(float sample) { return std::isfinite(sample); }

}  // namespace

static_assert(AudioFormat::kInt16 == SF_FORMAT_PCM_16 && AudioFormat::kFloat == SF_FORMAT_FLOAT);

bool IsAudioEnding(std::string_view ending) {
  return std::ranges::contains(kContainers, ending, &Container::ending);
}

void CloseAudio::operator()(SNDFILE* file) const { sf_close(file); }

Result<AudioReader> AudioReader::Open(const std::filesystem::path& path) {
  AudioReader reader;
  reader.path_ = path;
  const int number = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (number < 0) return Cannot("read", path, errno);
  SF_INFO info{};
  reader.file_.reset(sf_open_fd(number, SFM_READ, &info, /*close_desc=*/SF_TRUE));
  if (!reader.file_) {
    return Invalid("cannot read {} as audio: {} Give a WAV, FLAC, Ogg, MP3 or AIFF file",
                   JsonString(path.native()), sf_strerror(nullptr));
  }
  reader.format_ = {.rate = info.samplerate, .channels = info.channels, .encoding = info.format};
  if (info.seekable != 0 && info.frames < SF_COUNT_MAX) reader.format_.length = info.frames;
  return reader;
}

// libsndfile goes by the true length, and says so only in its log.
bool AudioReader::IsShorterThanStated() const {
  std::array<char, 4096> log{};
  sf_command(file_.get(), SFC_GET_LOG_INFO, log.data(), log.size() - 1);
  return std::string_view(log.data()).contains("(should be");
}

Result<std::vector<float>> AudioReader::Read(int64_t count) {
  const int64_t channels = format_.channels;
  std::vector<float> samples(count * channels);
  const int64_t got = sf_readf_float(file_.get(), samples.data(), count);
  samples.resize(got * channels);
  const auto damaged = [&](int64_t at, std::string_view cause) {
    return Invalid("{} is damaged at {:.3f} s: {}", JsonString(path_.native()),
                   static_cast<double>(position_ + at) / static_cast<double>(format_.rate), cause);
  };
  if (sf_error(file_.get()) != 0) return damaged(got, sf_strerror(file_.get()));
  // An MP3 file's length may be an estimate.
  if (got < count && position_ + got < format_.length.value_or(0) &&
      ContainerOf(format_.encoding) != SF_FORMAT_MPEG) {
    return damaged(got, "it ends sooner than it says");
  }
  if (const auto odd = std::ranges::find_if_not(samples, IsFinite); odd != samples.end())
    return damaged((odd - samples.begin()) / channels, Format("a sample is {}", *odd));
  position_ += got;
  return samples;
}

Result<std::unique_ptr<AudioWriter>> AudioWriter::Open(NewFile& file, const AudioFormat& like) {
  const std::string path = JsonString(file.path().native());
  const auto* container = std::ranges::find(kContainers, EndingOf(file.path()), &Container::ending);
  if (container == kContainers.end()) return Invalid("{} is not named as an audio file", path);
  SF_VIRTUAL_IO io{
      .get_filelen = [](void* self) -> sf_count_t {
        struct stat status{};
        fstat(static_cast<AudioWriter*>(self)->target_.descriptor(), &status);
        return status.st_size;
      },
      .seek = [](sf_count_t offset, int whence,
                 void* self) { return static_cast<AudioWriter*>(self)->Seek(offset, whence); },
      .read = [](void* /*bytes*/, sf_count_t /*count*/, void* /*self*/) { return sf_count_t{0}; },
      .write = [](const void* bytes, sf_count_t count,
                  void* self) { return static_cast<AudioWriter*>(self)->WriteBytes(bytes, count); },
      .tell = [](void* self) { return static_cast<AudioWriter*>(self)->Seek(0, SEEK_CUR); }};
  std::unique_ptr<AudioWriter> writer(new AudioWriter(file));
  SF_INFO info = InfoFor(*container, like);
  writer->encoding_ = info.format;
  writer->file_.reset(sf_open_virtual(&io, SFM_WRITE, &info, writer.get()));
  RONDO_TRY(writer->written_);
  if (!writer->file_) {
    return Invalid("cannot write {} with {} channels at {} Hz: {} A .wav file holds any", path,
                   like.channels, like.rate, sf_strerror(nullptr));
  }
  // That chunk has the time of day, so that no two files would be equal.
  if (HoldsFloats(writer->encoding_) && ContainerOf(writer->encoding_) != SF_FORMAT_RF64)
    sf_command(writer->file_.get(), SFC_SET_ADD_PEAK_CHUNK, nullptr, SF_FALSE);
  // A file with no samples needs its header too.
  if (ContainerOf(writer->encoding_) == SF_FORMAT_FLAC)
    sf_command(writer->file_.get(), SFC_UPDATE_HEADER_NOW, nullptr, 0);
  return writer;
}

int64_t AudioWriter::Seek(int64_t offset, int whence) {
  const int64_t position = lseek(target_.descriptor(), offset, whence);
  if (position < 0 && written_) written_ = Cannot("write", target_.path(), errno);
  return position;
}

int64_t AudioWriter::WriteBytes(const void* bytes, int64_t count) {
  if (written_) written_ = target_.Write({static_cast<const char*>(bytes), size_t(count)});
  return written_ ? count : 0;
}

Status AudioWriter::Write(std::span<const float> samples) {
  const std::string path = JsonString(target_.path().native());
  if (!std::ranges::all_of(samples, IsFinite))
    return Invalid("cannot write {}: a sample is not a finite number", path);
  const int64_t count = std::ssize(samples);
  const int bits = BitsOf(encoding_);
  int64_t done = 0;
  if (HoldsFloats(encoding_)) {
    done = sf_write_float(file_.get(), samples.data(), count);
  } else if (IsPerceptual(encoding_)) {
    std::vector<float> clipped(samples.begin(), samples.end());
    for (float& sample : clipped) sample = std::clamp(sample, -1.0F, 1.0F);
    done = sf_write_float(file_.get(), clipped.data(), count);
  } else if (bits <= 16) {
    done = sf_write_short(file_.get(), Quantize<int16_t>(samples, bits).data(), count);
  } else {
    done = sf_write_int(file_.get(), Quantize<int32_t>(samples, bits).data(), count);
  }
  RONDO_TRY(written_);
  if (done != count) return Invalid("cannot write {}: {}", path, sf_strerror(file_.get()));
  if (IsWav(encoding_) && Seek(0, SEEK_CUR) > kMostWavBytes)
    return Invalid("cannot write {}: a WAV file holds 4 GiB; end the name in .rf64 or .flac", path);
  return {};
}

Status AudioWriter::Finish() {
  const int error = sf_close(file_.release());
  RONDO_TRY(written_);
  if (error == 0) return {};
  return Invalid("cannot write {}: {}", JsonString(target_.path().native()),
                 sf_error_number(error));
}

}  // namespace rondo
