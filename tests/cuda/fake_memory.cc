// The fake's memory. What can be exported is a memfd, so that it works between processes too.
#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "tests/cuda/fake_machine.h"

namespace freestep::fake {
namespace {

// Of the file that is mapped from `data` on, or zero.
uint64_t InodeAt(const void* data) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (std::stoull(line, nullptr, 16) != reinterpret_cast<uintptr_t>(data)) continue;
    std::string skipped;
    uint64_t inode = 0;
    std::istringstream(line) >> skipped >> skipped >> skipped >> skipped >> inode;
    return inode;
  }
  return 0;
}

std::shared_ptr<SharedMemory> Poisoned(int64_t bytes) {
  std::shared_ptr file = SharedMemory::Create(bytes);
  std::fill_n(file->data(), bytes, kPoison);
  return file;
}

}  // namespace

const std::pair<const std::byte* const, Gpu::Mapping>* Gpu::Find(const std::byte* data) const {
  auto mapping = mappings_.upper_bound(data);
  if (mapping == mappings_.begin()) return nullptr;
  --mapping;
  return data < mapping->first + mapping->second.bytes ? &*mapping : nullptr;
}

std::byte* Gpu::Allocate(int64_t bytes) {
  ++counts_.host_waits;
  if (bytes > machine_.hardware.gpu_bytes - allocated_bytes_) return nullptr;
  allocated_bytes_ += bytes;
  const auto file = Poisoned(bytes);
  mappings_[file->data()] = {bytes, file->handle().inode, file, true};
  return file->data();
}

void Gpu::Free(void* data) {
  Synchronize();
  const Mapping& mapping = mappings_.at(static_cast<std::byte*>(data));
  if (machine_.imports[mapping.memory] > 0) Fault("memory is freed while another process has it");
  allocated_bytes_ -= mapping.bytes;
  mappings_.erase(static_cast<std::byte*>(data));
}

SharedMemory::Handle Gpu::Export(void* data) {
  const auto mapping = mappings_.find(static_cast<std::byte*>(data));
  if (mapping != mappings_.end() && mapping->second.owned) return mapping->second.file->handle();
  Fault("only a whole allocation of cudaMalloc can be exported");
  return {};
}

std::byte* Gpu::Import(const SharedMemory::Handle& handle) {
  const PeerAccess access = machine_.hardware.peer_access;
  const auto own = [&](const auto& entry) { return entry.second.memory == handle.inode; };
  if (access == PeerAccess::kRefusedAndHidden || std::ranges::any_of(mappings_, own)) {
    return nullptr;
  }
  if (access == PeerAccess::kRefused) Fault("memory is imported from a GPU without peer access");
  const std::shared_ptr<SharedMemory> file =
      access == PeerAccess::kGarbled ? Poisoned(handle.bytes) : SharedMemory::Open(handle);
  mappings_[file->data()] = {handle.bytes, file->handle().inode, file};
  ++machine_.imports[file->handle().inode];
  return file->data();
}

void Gpu::Unmap(void* data) {
  const auto mapping = mappings_.extract(static_cast<std::byte*>(data));
  for (const Machine::Use& use : machine_.uses[mapping.mapped().memory]) {
    if (use.gpu != this || Observed(use)) continue;
    Fault("memory is unmapped while a stream may still use it");
    RunAll();
    break;
  }
  if (mapping.mapped().file) --machine_.imports[mapping.mapped().memory];
}

bool Gpu::Pin(void* host, int64_t bytes) {
  ++counts_.host_waits;
  if (bytes > machine_.hardware.lockable_bytes - pinned_bytes_) return false;
  pinned_bytes_ += bytes;
  // A second mapping of the same pages, since the GPU's address need not be the host's.
  auto* mapped = static_cast<std::byte*>(mremap(host, 0, bytes, MREMAP_MAYMOVE));
  pinned_[host] = {mapped, [bytes](std::byte* data) { munmap(data, bytes); }};
  mappings_[mapped] = {bytes, InodeAt(mapped), nullptr};
  return true;
}

void Gpu::Unpin(void* host) {
  pinned_bytes_ -= mappings_.at(Pinned(host)).bytes;
  Unmap(Pinned(host));
  pinned_.erase(host);
}

Buffer Gpu::AllocateCached(int64_t bytes, cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  const auto reused = released_.find({stream, bytes});
  std::byte* data = reused != released_.end() ? released_.extract(reused).mapped()
                                              : cache_.emplace_back(bytes, kPoison).data();
  mappings_[data] = {bytes, reinterpret_cast<uintptr_t>(data), nullptr};
  return {data, [this, bytes, stream](std::byte* released) {
            const std::lock_guard lock(mutex_);
            Compute(stream, {Writes(released, bytes)},
                    [=] { std::fill_n(released, bytes, kPoison); });
            released_.emplace(std::pair(stream, bytes), released);
          }};
}

void Gpu::Exit() {
  for (const auto& [data, mapping] : mappings_) {
    if (mapping.owned) {
      std::fill_n(mapping.file->data(), mapping.bytes, kPoison);
    }
  }
}

}  // namespace freestep::fake
