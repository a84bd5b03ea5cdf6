// What passes through a link's socket.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "files/descriptor.h"

namespace rondo::link {

struct Packet {
  std::string bytes;  // Never empty.
  Descriptor file;
};

// Both give no file where they fail. The name is abstract.
Descriptor Listen(std::string_view name);
// `patience` is as for SetPatience, and holds from the start.
Descriptor Connect(std::string_view name, std::chrono::seconds patience);
// For each later send and receive. Zero for no limit.
void SetPatience(const Descriptor& socket, std::chrono::seconds patience);

bool Send(const Descriptor& socket, std::string_view bytes, const Descriptor& file = Descriptor());
// None at the socket's end, after its patience, and for a packet that is too long.
std::optional<Packet> Receive(const Descriptor& socket);

}  // namespace rondo::link
