// Protobuf's text form, under a schema that leaves fields out.
#pragma once

#include <google/protobuf/message.h>

#include <string>
#include <string_view>
#include <vector>

namespace rondo {

struct TextFaults {
  std::string error;                 // The first, with its line. The message has what came before.
  std::vector<std::string> unknown;  // The fields that it lacks, but for those within an Unread.
  std::vector<std::string> words;    // Every identifier outside strings and comments.
};

TextFaults ParseText(std::string_view text, google::protobuf::Message& message);

}  // namespace rondo
