#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

#include "absl/strings/str_cat.h"

namespace freestep {

// What the engine throws. The message names the cause and, where there is one, the remedy.
//
// Not absl::Status: the static Abseil of Debian and Ubuntu is not position-independent in the parts
// that Status, Time and the hash containers need, so they cannot be linked into a Python module.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(const char* start, const Parts&... rest)
      : std::runtime_error(absl::StrCat(kPrefix, start, rest...)) {}

  // The message without its prefix, to be quoted in another.
  const char* cause() const { return what() + sizeof kPrefix - 1; }

 private:
  static constexpr char kPrefix[] = "freestep: ";  // NOLINT(modernize-avoid-c-arrays)
};

// A size for a message, rounded up.
inline std::string MiB(int64_t bytes) {
  return absl::StrCat((bytes + (1 << 20) - 1) >> 20, " MiB");
}

// Describes errno.
inline std::string SystemMessage() { return std::generic_category().message(errno); }

}  // namespace freestep
