#pragma once

namespace freestep {

// While on, torch asks for huge pages under large CPU tensors. An optimizer makes temporaries as
// large as its partition in every step, and faulting them in page by page takes as long as its
// arithmetic. Needs the GIL.
void AdviseHugePages(bool on);

// The largest temporaries are also kept for the next of the same size, until this call or a request
// for another size. Meanwhile the kernel may take their pages if it runs short.
void FreeKeptPages();

}  // namespace freestep
