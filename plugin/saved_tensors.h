// Saved-tensor hooks that keep weights out of autograd graphs. A weight, or any view of one, is
// saved as a token, which fetches its unit again when backward asks for it. All need the GIL.
#pragma once

#include <pybind11/pybind11.h>

namespace freestep {

// Tensors other than weights go to `next`, which is the hook of whoever else asked to see saved
// tensors. If it is None, they are kept, and checked for in-place changes as autograd would.
pybind11::object PackSavedTensor(pybind11::handle next, pybind11::handle tensor);
pybind11::object UnpackSavedTensor(pybind11::handle next, pybind11::handle packed);

// Installs the hooks on this thread, unless some are there or none are needed. True if it did.
bool PushSavedTensorHooks();
void PopSavedTensorHooks();

}  // namespace freestep
