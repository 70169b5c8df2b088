// The collective transport on MPI_COMM_WORLD's ranks, for programs that have called MPI_Init. Only
// that thread may use it. MPI's launcher ends the job if a rank is lost.
#pragma once

#include <memory>

#include "engine/transport/collective/backend.h"
#include "engine/transport/collective/mail.h"

namespace freestep::collective {

// Both are collective.
std::unique_ptr<Mail> MakeMpiMail();
std::shared_ptr<Backend> MakeMpiBackend(bool accelerator);

}  // namespace freestep::collective
