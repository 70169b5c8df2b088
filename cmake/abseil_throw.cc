// In the static Abseil of Debian and Ubuntu, the object that defines this function is not
// position-independent. With a definition here, the linker leaves that object out.
#include <stdexcept>

#include "absl/base/internal/throw_delegate.h"

void absl::base_internal::ThrowStdOutOfRange(const char* what_arg) {
  throw std::out_of_range(what_arg);
}

// The linker is told to look for this, so it takes this object before it comes to Abseil's.
extern "C" void freestep_abseil_throw() {}
