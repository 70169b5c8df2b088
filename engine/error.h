#pragma once

#include <cerrno>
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
      : std::runtime_error(absl::StrCat("freestep: ", start, rest...)) {}
};

// Describes errno.
inline std::string SystemMessage() { return std::generic_category().message(errno); }

}  // namespace freestep
