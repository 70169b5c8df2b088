#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace freestep {

// A mapping of an anonymous file (memfd). It has no name in any file system, so the kernel frees it
// with the last process that maps it, however that process ends. Others reach it through the
// creator's /proc entry, which the kernel opens only to the same user.
class SharedMemory {
 public:
  // What another process needs to open it.
  struct Handle {
    int64_t pid = 0;
    int64_t descriptor = 0;
    uint64_t inode = 0;
    int64_t bytes = 0;

    // As the start of a message.
    std::string Encode() const;
    static Handle Decode(const std::string& message);
  };

  static std::unique_ptr<SharedMemory> Create(int64_t bytes);
  static std::unique_ptr<SharedMemory> Open(const Handle& handle);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  // Takes the RAM now rather than page by page, and in huge pages if it can. For the creator.
  void Commit();

  std::byte* data() const { return data_; }
  const Handle& handle() const { return handle_; }

  // False once the creator has destroyed its object or has ended, even if nobody has reaped it.
  bool CreatorPresent() const;

 private:
  explicit SharedMemory(int descriptor) : descriptor_(descriptor) {}
  void Map();

  int descriptor_;
  Handle handle_;
  std::byte* data_ = nullptr;
};

}  // namespace freestep
