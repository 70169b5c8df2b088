// The part of NCCL that freestep calls, on the fake machine, between threads or processes. These
// are faults:
//   - a call on a thread whose GPU is not current, or beside another call on its communicator;
//   - a call while the last is ncclInProgress, or on a communicator that has ended;
//   - ranks whose calls differ, also in their order among other communicators' collectives;
//   - two collectives of one GPU that nothing orders;
//   - buffers that overlap, other than in place.
// A non-blocking call reaches its stream as late as it may: once a poll reports ncclSuccess.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <optional>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "engine/error.h"
#include "tests/cuda/fake_machine.h"

namespace freestep::fake {
namespace {

constexpr int kMostRanks = 16;

enum class Kind : uint8_t { kAllGather, kReduceScatter, kPointToPoint };

// What both ends of a message must agree on.
struct Signature {
  Kind kind = Kind::kPointToPoint;
  ncclDataType_t type = ncclUint8;
  int64_t bytes = 0;
  float factor = 1;
  uint32_t foreign_collectives = 0;

  bool operator==(const Signature&) const = default;
};

// In memory that a communicator's ranks share.
struct Board {
  struct Mailbox {
    std::atomic<bool> full;
    Signature signature;
    SharedMemory::Handle payload;
  };

  std::atomic<uint32_t> changes;
  std::atomic<int> joined;
  std::array<std::array<Mailbox, kMostRanks>, kMostRanks> mail;  // by sender and receiver
};

// Every collective is a message to each rank, and one from each.
struct Message {
  int peer = 0;
  Signature signature;
  std::byte* data = nullptr;
  std::shared_ptr<SharedMemory> payload = nullptr;
};

struct Operation {
  cudaStream_t stream = nullptr;
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::vector<Access> accesses;
};

int64_t BytesOf(size_t count, ncclDataType_t type) {
  return static_cast<int64_t>(count) * (type == ncclUint8 ? 1 : (type == ncclFloat32 ? 4 : 2));
}

// Rounds after each term, as a ring does.
template <class Number>
void Sum(const std::vector<Message>& terms) {
  const Signature& signature = terms[0].signature;
  for (size_t at = 0; at < signature.bytes / sizeof(Number); ++at) {
    auto sum = static_cast<Number>(0.0F);
    for (const Message& term : terms) {
      const auto value = static_cast<float>(reinterpret_cast<Number*>(term.payload->data())[at]);
      const auto scaled = static_cast<float>(static_cast<Number>(value * signature.factor));
      sum = static_cast<Number>(static_cast<float>(sum) + scaled);
    }
    reinterpret_cast<Number*>(terms[0].data)[at] = sum;
  }
}

void Deliver(const std::vector<Message>& messages) {
  if (!messages.empty() && messages[0].signature.kind == Kind::kReduceScatter) {
    const ncclDataType_t type = messages[0].signature.type;
    if (type == ncclFloat32) return Sum<float>(messages);
    return type == ncclFloat16 ? Sum<__half>(messages) : Sum<__nv_bfloat16>(messages);
  }
  for (const Message& each : messages) {
    std::copy_n(each.payload->data(), each.signature.bytes, each.data);
  }
}

}  // namespace
}  // namespace freestep::fake

using namespace freestep;        // NOLINT(google-build-using-namespace)
using namespace freestep::fake;  // NOLINT(google-build-using-namespace)

struct ncclComm {  // NOLINT(readability-identifier-naming)
  Board& board() const { return *reinterpret_cast<Board*>(shared->data()); }

  ncclResult_t Refuse(const char* fault) const {
    gpu.Fault(std::string("NCCL: ") + fault);
    return ncclInvalidUsage;
  }

  ncclResult_t Call(absl::FunctionRef<ncclResult_t()> body) {
    if (busy.exchange(true)) return Refuse("two threads use a communicator at once");
    const absl::Cleanup done = [this] { busy = false; };
    return shared ? body() : Refuse("a communicator is used after its end");
  }

  ncclResult_t Start(Operation operation) {
    gpu.Enter();
    return Call([&] {
      if (pending) return Refuse("a call is made while the last is in progress");
      gpu.Drain(operation.stream);
      for (Message& send : operation.sends) {
        send.payload = SharedMemory::Create(send.signature.bytes);
        std::copy_n(send.data, send.signature.bytes, send.payload->data());
        Board::Mailbox& box = board().mail.at(rank).at(send.peer);
        box.signature = send.signature;
        box.payload = send.payload->handle();
        box.full = true;
      }
      ++board().changes;
      pending = std::move(operation);
      ncclResult_t result = ncclInProgress;
      while (blocking && (result = Progress()) == ncclInProgress) std::this_thread::yield();
      return result;
    });
  }

  ncclResult_t Progress() {
    if (gpu.machine().network_down) return ncclRemoteError;
    if (!pending) return ncclSuccess;
    const uint32_t seen = board().changes;
    bool complete = board().joined == world;
    for (Message& receive : pending->receives) {
      Board::Mailbox& box = board().mail.at(receive.peer).at(rank);
      if (!receive.payload && box.full) {
        if (box.signature != receive.signature) return Refuse("ranks make different calls");
        try {
          receive.payload = SharedMemory::Open(box.payload);
        } catch (const Error&) {
          return ncclRemoteError;
        }
        box.full = false;
        ++board().changes;
      }
      complete &= receive.payload != nullptr;
    }
    for (const Message& send : pending->sends) complete &= !board().mail[rank][send.peer].full;
    if (!complete) {
      if (gpu.sleep) gpu.sleep(board().changes, seen);
      return ncclInProgress;
    }
    if (!pending->accesses.empty()) {
      gpu.Compute(pending->stream, pending->accesses,
                  [messages = pending->receives] { Deliver(messages); });
      gpu.NoteCollective(pending->stream);
    }
    pending.reset();
    return ncclSuccess;
  }

  // `own` has one rank's `bytes`, and `all` those of all.
  ncclResult_t Collective(Signature signature, const void* own, const void* all,
                          cudaStream_t stream) {
    auto* one = static_cast<std::byte*>(const_cast<void*>(own));
    auto* each = static_cast<std::byte*>(const_cast<void*>(all));
    const int64_t bytes = signature.bytes;
    const bool gathers = signature.kind == Kind::kAllGather;
    signature.foreign_collectives = gpu.foreign_collectives();
    const bool in_place = one == each + rank * bytes;
    Operation operation{stream, {}, {}, {{each, world * bytes, gathers || in_place}}};
    if (!in_place) operation.accesses.push_back({one, bytes, !gathers});
    for (int peer = 0; peer < world; ++peer) {
      operation.sends.push_back({peer, signature, gathers ? one : each + peer * bytes});
      operation.receives.push_back({peer, signature, gathers ? each + peer * bytes : one});
    }
    return Start(std::move(operation));
  }

  Gpu& gpu;
  int rank;
  int world;
  bool blocking;
  std::unique_ptr<SharedMemory> shared;  // until its end
  std::optional<Operation> pending = {};
  std::optional<float> half_factor = {};
  std::atomic<bool> busy = false;
};

namespace {

// Communicators stay, so that a use after their end can be told.
std::list<std::unique_ptr<ncclComm>>& Communicators() {
  static auto* const all = new std::list<std::unique_ptr<ncclComm>>;
  return *all;
}

struct Group {
  ncclComm_t comm = nullptr;
  Operation operation;
};

thread_local std::optional<Group> group;
thread_local std::unique_ptr<SharedMemory> newest_board;

ncclResult_t AddToGroup(bool sends, Message message, ncclComm_t comm, cudaStream_t stream) {
  if (!group) return comm->Refuse("a send or receive outside a group can block");
  group->comm = comm;
  group->operation.stream = stream;
  group->operation.accesses.push_back({message.data, message.signature.bytes, !sends});
  message.signature.foreign_collectives = comm->gpu.foreign_collectives();
  (sends ? group->operation.sends : group->operation.receives).push_back(std::move(message));
  return ncclSuccess;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  newest_board = SharedMemory::Create(sizeof(Board));
  newest_board->handle().Encode().copy(id->internal, sizeof *id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int world, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const bool blocking = config == nullptr || config->blocking != 0;
  *comm = new ncclComm{Gpu::Current(), rank, world, blocking,
                       SharedMemory::Open(SharedMemory::Handle::Decode({id.internal, sizeof id}))};
  Communicators().emplace_back(*comm);
  ++(*comm)->board().joined;
  return (*comm)->Start({});
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int world, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, world, id, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return comm->Call([&] {
    *state = comm->Progress();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return comm->Call([&] {
    comm->pending.reset();
    comm->shared = nullptr;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  if (comm->pending) return comm->Refuse("a communicator is used before it is ready");
  if (type != ncclFloat16 || residence != ncclScalarHostImmediate) return ncclInvalidArgument;
  comm->half_factor = static_cast<float>(*static_cast<__half*>(scalar));
  *op = ncclNumOps;
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->Collective({Kind::kAllGather, type, BytesOf(count, type)}, from, to, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const bool scaled = op == ncclNumOps && type == ncclFloat16 && comm->half_factor;
  if (op != ncclSum && !scaled) return comm->Refuse("a sum is not one of its type's");
  const float factor = scaled ? comm->half_factor.value_or(1) : 1;
  return comm->Collective({Kind::kReduceScatter, type, BytesOf(count, type), factor}, to, from,
                          stream);
}

ncclResult_t ncclGroupStart() {
  group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  auto* data = static_cast<std::byte*>(const_cast<void*>(from));
  return AddToGroup(true, {peer, {.bytes = BytesOf(count, type)}, data}, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  auto* data = static_cast<std::byte*>(to);
  return AddToGroup(false, {peer, {.bytes = BytesOf(count, type)}, data}, comm, stream);
}

ncclResult_t ncclGroupEnd() {
  Group ended = std::exchange(group, std::nullopt).value_or(Group{});
  return ended.comm != nullptr ? ended.comm->Start(std::move(ended.operation)) : ncclSuccess;
}
