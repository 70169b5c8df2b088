// The watchdog of this process.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>

#include "engine/watchdog/watchdog.h"

namespace freestep {

// Null before StartWatching, and in a forked child.
std::shared_ptr<watchdog::Watchdog> CurrentWatchdog();

// From now on `dog` hears of this process's collectives, fences, crash or exit. The calling thread
// is the training thread. Null stops it. An earlier watchdog is closed as if its job had ended
// well.
void StartWatching(std::shared_ptr<watchdog::Watchdog> dog);

void MarkTrainingThread();
// True on the training thread, and on autograd's threads, for which that one waits.
bool OnTrainingThread();

// "train.py:88", with the library function that it called if that is not torch's. Takes the GIL.
std::string CallSite();

// Backward calls no module, so its place is known only by the weights and gradients that it
// touches.
void NoteBackwardIn(const std::string& unit);

void DefineWatchdog(pybind11::module_& module);

}  // namespace freestep
