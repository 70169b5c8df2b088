// Links into a shared library only if the parts of Abseil that freestep uses can.
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

std::string Probe(int number) { return absl::StrCat(number, " ", 0.5 * number); }
