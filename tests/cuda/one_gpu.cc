// Linked into a program that was written for a real GPU, this gives it a fake one.
#include <cstdlib>
#include <iostream>

#include "tests/cuda/fake_machine.h"

namespace freestep::fake {
namespace {

// Never destroyed, like a GPU.
const Machine* const kMachine = [] {
  auto* machine = new Machine;
  machine->fault = [](const std::string& text) {
    std::cerr << "fault on the fake " << text << '\n';
    std::abort();
  };
  Gpu::of_process = &machine->gpus.emplace_back(*machine, 0);
  return machine;
}();

}  // namespace
}  // namespace freestep::fake
