#pragma once

#include <string>
#include <string_view>

namespace freestep::watchdog {

// Whether `input`, a relay's message or a result of FuzzInputOf, was accepted.
bool Fuzz(std::string_view input);

std::string FuzzInputOf(const std::string& record);

}  // namespace freestep::watchdog
