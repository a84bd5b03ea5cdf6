// Writes the bytes that Protobuf would, with no message in between to copy the tensors into.
#include <span>
#include <type_traits>
#include <utility>

#include "proto/translate.h"
#include "server/rpc/messages.h"
#include "server/rpc/stream_wire.h"

namespace rondo {
namespace {

using Gaps = std::vector<GappedResponse::Gap>;

// Fields, whose numbers are below 16. Without a place to write them to, it only counts.
class Output {
 public:
  explicit Output(char* to = nullptr, Gaps* gaps = nullptr) : to_(to), gaps_(gaps) {}

  size_t size() const { return size_; }

  // These leave out a zero or empty value.
  void Integer(int field, uint64_t value) {
    if (value != 0) Head(field, kVarint, value);
  }
  void Bytes(int field, std::string_view bytes) {
    if (!bytes.empty()) OptionalBytes(field, bytes);
  }
  void BytesOrGap(int field, std::string_view bytes) {
    if (gaps_ == nullptr || bytes.size() < GappedResponse::kLeastGap) return Bytes(field, bytes);
    Head(field, kSized, bytes.size());
    if (to_ != nullptr) gaps_->emplace_back(size_, bytes);
  }
  void Integers(int field, std::span<const int64_t> values) {
    if (values.empty()) return;
    Message(field, [&](Output& out) {
      for (const int64_t value : values) out.Varint(value);
    });
  }

  void OptionalBytes(int field, std::string_view bytes) {
    Head(field, kSized, bytes.size());
    Raw(bytes);
  }
  void Message(int field, const auto& write) {
    Output counted;
    write(counted);
    Head(field, kSized, counted.size_);
    if (to_ == nullptr && gaps_ == nullptr) {
      size_ += counted.size_;
    } else {
      write(*this);
    }
  }
  void Copy(int field, const google::protobuf::MessageLite& message) {
    const size_t bytes = message.ByteSizeLong();
    Head(field, kSized, bytes);
    if (to_ != nullptr) {
      std::ignore =
          message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(to_ + size_));
    }
    size_ += bytes;
  }

 private:
  static constexpr int kVarint = 0, kSized = 2;

  void Head(int field, int type, uint64_t value) {
    Varint(field << 3 | type);
    Varint(value);
  }
  void Varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) Byte(value | 0x80);
    Byte(value);
  }
  void Byte(uint64_t value) {
    if (to_ != nullptr) to_[size_] = static_cast<char>(value);
    ++size_;
  }
  void Raw(std::string_view bytes) {
    if (to_ != nullptr) bytes.copy(to_ + size_, bytes.size());
    size_ += bytes.size();
  }

  char* to_;
  Gaps* gaps_;
  size_t size_ = 0;
};

// A view's bytes are copied. Those of the reply's own tensor may be a gap.
template <typename T>
void WriteTensor(int field, const T& tensor, Output& to) {
  to.Message(field, [&](Output& out) {
    out.Integer(v1::Tensor::kTypeFieldNumber, ToProto(tensor.type));
    out.Integers(v1::Tensor::kShapeFieldNumber, tensor.shape);
    if constexpr (std::is_same_v<T, Tensor>) {
      out.BytesOrGap(v1::Tensor::kDataFieldNumber, tensor.bytes);
    } else {
      out.Bytes(v1::Tensor::kDataFieldNumber, tensor.bytes);
    }
  });
}

void WriteSnapshot(int field, const Snapshot& snapshot, Output& to) {
  using Of = v1::Snapshot;
  to.Message(field, [&](Output& out) {
    out.Integer(Of::kFormatFieldNumber, snapshot.format);
    out.Bytes(Of::kModelFieldNumber, snapshot.model);
    out.Integer(Of::kModelVersionFieldNumber, snapshot.model_version);
    out.Bytes(Of::kModelHashFieldNumber, snapshot.model_hash);
    out.Integer(Of::kPositionFieldNumber, snapshot.position);
    for (const TensorView& tensor : snapshot.state) WriteTensor(Of::kStateFieldNumber, tensor, out);
    if (snapshot.remainder) WriteTensor(Of::kRemainderFieldNumber, *snapshot.remainder, out);
    if (!snapshot.config) return;
    out.OptionalBytes(Of::kConfigFieldNumber, *snapshot.config);
    out.Integer(Of::kFrameFieldNumber, static_cast<uint32_t>(snapshot.frame));
    out.Integer(Of::kSampleRateFieldNumber, static_cast<uint32_t>(snapshot.sample_rate));
    out.Integer(Of::kSamplesFieldNumber, snapshot.samples);
  });
}

void WriteError(int field, const Error& error, Output& to) {
  to.Message(field, [&](Output& out) {
    out.Integer(v1::Error::kCodeFieldNumber, std::to_underlying(error.code));
    out.Bytes(v1::Error::kMessageFieldNumber, error.message);
  });
}

// Returns its size.
size_t WriteReply(const StreamReply& reply, Output to) {
  using Of = v1::StreamResponse;
  constexpr int kKey = 1, kValue = 2;  // Of a map's entry.
  if (reply.y) WriteTensor(Of::kYFieldNumber, *reply.y, to);
  for (const auto& [id, snapshot] : reply.snapshots) {
    to.Message(Of::kSnapshotsFieldNumber, [&](Output& out) {
      out.Integer(v1::SequenceSnapshot::kIdFieldNumber, id);
      WriteSnapshot(v1::SequenceSnapshot::kSnapshotFieldNumber, snapshot, out);
    });
  }
  for (const auto& [id, error] : reply.errors) {
    to.Message(Of::kErrorsFieldNumber, [&](Output& out) {
      out.Integer(v1::SequenceError::kIdFieldNumber, id);
      WriteError(v1::SequenceError::kErrorFieldNumber, error, out);
    });
  }
  if (!reply.accepted) WriteError(Of::kRefusalFieldNumber, reply.accepted.error(), to);
  to.Integer(Of::kHandoverFieldNumber, reply.handover);
  if (reply.outcome) {
    thread_local v1::Execution execution;  // Its strings keep their memory.
    WriteExecution(*reply.model, *reply.outcome, execution);
    to.Copy(Of::kExecutionFieldNumber, execution);
  }
  for (const auto& [name, tensor] : reply.outputs) {
    to.Message(Of::kOutputsFieldNumber, [&](Output& out) {
      out.OptionalBytes(kKey, name);
      WriteTensor(kValue, tensor, out);
    });
  }
  to.Integers(Of::kFramesFieldNumber, reply.frames);
  for (const auto& [name, counts] : reply.rows) {
    to.Message(Of::kRowsFieldNumber, [&](Output& out) {
      out.OptionalBytes(kKey, name);
      out.Message(kValue,
                  [&](Output& rows) { rows.Integers(v1::Rows::kCountsFieldNumber, counts); });
    });
  }
  return to.size();
}

}  // namespace

size_t ResponseSize(const StreamReply& reply) { return WriteReply(reply, Output()); }

void WriteResponse(const StreamReply& reply, char* to) { WriteReply(reply, Output(to)); }

GappedResponse::GappedResponse(const StreamReply& reply) {
  bytes.resize_and_overwrite(WriteReply(reply, Output(nullptr, &gaps)), [&](char* to, size_t) {
    return WriteReply(reply, Output(to, &gaps));
  });
}

}  // namespace rondo
