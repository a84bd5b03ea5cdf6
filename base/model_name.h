// How a caller names a model: "speech", or "speech/2" for one of its versions.
#pragma once

#include <cstddef>
#include <string_view>

namespace rondo {

// It views the text. A model has the name of a file, so that has no slash of its own.
struct ModelName {
  // Only a number makes a version. So all of "../speech" is a model's name, which no model has.
  static constexpr ModelName Parse(std::string_view text) {
    const size_t slash = text.find('/');
    if (slash == std::string_view::npos) return {text};
    const std::string_view number = text.substr(slash + 1);
    if (number.empty() || number.find_first_not_of("0123456789") != std::string_view::npos)
      return {text};
    return {text.substr(0, slash), number};
  }

  bool operator==(const ModelName&) const = default;

  std::string_view model;
  std::string_view version;  // Empty where the server chooses.
};

}  // namespace rondo
