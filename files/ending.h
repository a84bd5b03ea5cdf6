// What a file's name says of its format.
#pragma once

#include <filesystem>
#include <string>

namespace rondo {

// Such as ".wav", in lower case.
inline std::string EndingOf(const std::filesystem::path& path) {
  std::string ending = path.extension();
  for (char& letter : ending) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return ending;
}

}  // namespace rondo
