#include "engine/device/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/device/host_memory.h"
#include "engine/error.h"

namespace freestep {
namespace {

// MADV_COLLAPSE of Linux 6.1, which older headers lack. Unlike MADV_HUGEPAGE, it works on shared
// memory under the distributions' settings.
constexpr int kCollapse = 25;

std::string PathOf(const SharedMemory::Handle& handle) {
  return absl::StrCat("/proc/", handle.pid, "/fd/", handle.descriptor);
}

// Descriptors and process numbers are reused, so the path alone does not identify the file.
bool StillThere(const SharedMemory::Handle& handle) {
  struct stat file{};
  return stat(PathOf(handle).c_str(), &file) == 0 && file.st_ino == handle.inode &&
         file.st_size == handle.bytes;
}

}  // namespace

std::string SharedMemory::Handle::Encode() const {
  return {reinterpret_cast<const char*>(this), sizeof *this};
}

SharedMemory::Handle SharedMemory::Handle::Decode(const std::string& message) {
  Handle handle;
  message.copy(reinterpret_cast<char*>(&handle), sizeof handle);
  return handle;
}

std::unique_ptr<SharedMemory> SharedMemory::Create(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  const int descriptor = memfd_create("freestep", MFD_CLOEXEC);
  std::unique_ptr<SharedMemory> memory(new SharedMemory(descriptor));
  struct stat file{};
  if (descriptor < 0 || fchmod(descriptor, S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(descriptor, bytes) != 0 || fstat(descriptor, &file) != 0) {
    throw Error("cannot make ", bytes, " bytes of shared memory: ", SystemMessage());
  }
  memory->handle_ = {getpid(), descriptor, file.st_ino, bytes};
  memory->Map();
  return memory;
}

std::unique_ptr<SharedMemory> SharedMemory::Open(const Handle& handle) {
  const int descriptor = StillThere(handle) ? open(PathOf(handle).c_str(), O_RDWR | O_CLOEXEC) : -1;
  if (descriptor < 0) {
    throw Error("cannot open the memory of another rank at ", PathOf(handle),
                ". Unless that rank has failed, run all ranks as one user and in one container.");
  }
  std::unique_ptr<SharedMemory> memory(new SharedMemory(descriptor));
  memory->handle_ = handle;
  memory->Map();
  // Only the creator keeps a descriptor: that is how the others tell that it is there.
  close(std::exchange(memory->descriptor_, -1));
  return memory;
}

SharedMemory::~SharedMemory() {
  if (data_ != nullptr) munmap(data_, handle_.bytes);
  if (descriptor_ >= 0) close(descriptor_);
}

void SharedMemory::Commit() {
  for (int64_t at = 0; at + kHugePage <= handle_.bytes; at += kHugePage) {
    // It takes a range only if some page is there. Where it fails, pages stay small.
    if (fallocate(descriptor_, 0, at, 1) != 0 || madvise(data_ + at, kHugePage, kCollapse) != 0) {
      break;
    }
  }
  while (fallocate(descriptor_, 0, 0, handle_.bytes) != 0) {
    if (errno == EINTR) continue;
    throw Error("cannot allocate ", MiB(handle_.bytes), " of host memory: ", SystemMessage());
  }
}

bool SharedMemory::CreatorPresent() const { return StillThere(handle_); }

void SharedMemory::Map() {
  // Huge pages need an aligned address, and there is likely room for one where this much was free.
  void* place = nullptr;
  if (size_t room = handle_.bytes + kHugePage; handle_.bytes >= kHugePage) {
    place = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(place, room);
    std::align(kHugePage, handle_.bytes, place, room);
  }
  void* data = mmap(place, handle_.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (data == MAP_FAILED) {
    throw Error("cannot map ", handle_.bytes, " bytes of shared memory: ", SystemMessage());
  }
  data_ = static_cast<std::byte*>(data);
}

}  // namespace freestep
