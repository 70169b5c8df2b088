#pragma once

#include <memory>

#include "engine/transport/observer.h"

namespace freestep {

// Passes a transport's waits and findings on to this process's watchdog, whenever it has one.
std::unique_ptr<Observer> ObserveForWatchdog(int world);

}  // namespace freestep
