#pragma once

#include <cstdint>

namespace freestep {

// In the order in which a micro-batch usually has them.
enum class Pass : uint8_t { kInference, kForward, kBackward };

}  // namespace freestep
