// The bytes that a link or an HTTP connection has received, and that no call has taken yet.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/format.h"
#include "server/rpc/intake.h"

namespace rondo {

// It counts them in the intake, as one connection with one call. One thread calls it.
class HeldBytes {
 public:
  // Any thread may call `refuse`. All the bytes are then to be freed soon.
  HeldBytes(Intake& intake, std::function<void(Error)> refuse,
            Intake::Reader::Kind kind = Intake::Reader::Kind::kStream,
            std::optional<uid_t> user = std::nullopt)
      : intake_(intake), peer_(intake.Connect(user)), refuse_(std::move(refuse)), kind_(kind) {}
  ~HeldBytes() {
    reader_.reset();
    intake_.Disconnect(*peer_);
  }

  // As Intake::Find takes it.
  std::string peer() const { return Format("/{}", peer_->number()); }

  void Add(int64_t bytes) {
    if (!reader_) reader_.emplace(intake_, peer(), kind_, refuse_);
    bytes_ += bytes;
    if (intake_.NoteReceived(*peer_, bytes)) intake_.Shed();
  }

  void Free(int64_t bytes) {
    if (bytes == 0 || !reader_) return;
    reader_->NoteFreed(bytes);
    bytes_ -= bytes;
    if (bytes_ == 0) reader_.reset();
  }

 private:
  Intake& intake_;
  const std::shared_ptr<Intake::Peer> peer_;
  const std::function<void(Error)> refuse_;
  const Intake::Reader::Kind kind_;
  std::optional<Intake::Reader> reader_;
  int64_t bytes_ = 0;
};

}  // namespace rondo
