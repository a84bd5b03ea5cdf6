// The requests that a link has copied out of its ring, and that no stream has taken yet.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "base/format.h"
#include "server/rpc/intake.h"

namespace rondo {

// It counts them in the intake, as one connection with one call. One thread calls it.
class HeldBytes {
 public:
  // Any thread may call `refuse`. All the bytes are then to be freed soon.
  HeldBytes(Intake& intake, std::function<void(Error)> refuse)
      : intake_(intake), peer_(intake.Connect(std::nullopt)), refuse_(std::move(refuse)) {}
  ~HeldBytes() {
    reader_.reset();
    intake_.Disconnect(*peer_);
  }

  void Add(int64_t bytes) {
    if (!reader_)
      reader_.emplace(intake_, Format("/{}", peer_->number()), Intake::Reader::Kind::kStream,
                      refuse_);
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
  std::optional<Intake::Reader> reader_;
  int64_t bytes_ = 0;
};

}  // namespace rondo
