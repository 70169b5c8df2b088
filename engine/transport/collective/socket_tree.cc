#include "engine/transport/collective/socket_tree.h"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <set>
#include <utility>

#include "engine/transport/collective/wire.h"

namespace freestep::collective {
namespace {

constexpr std::chrono::milliseconds kLongestPoll(50);
constexpr std::chrono::milliseconds kTick(200);

struct Header {
  uint32_t kind;
  uint32_t bytes;
};

// A forked child, such as a data loader's worker, would keep the sockets of a dead rank open.
struct OpenSockets {
  static OpenSockets& Get() {
    static auto* const open = [] {
      pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); },
                     [] {
                       std::ranges::for_each(std::exchange(Get().all, {}), close);
                       Get().mutex.unlock();
                     });
      return new OpenSockets;
    }();
    return *open;
  }

  std::mutex mutex;
  std::set<int> all;
};

// False at the end of the stream, with errno zero, or on an error.
bool Read(int socket, void* to, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    errno = 0;
    const ssize_t count = recv(socket, static_cast<char*>(to) + done, bytes - done, MSG_WAITALL);
    if (count <= 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

std::string NameOf(const SocketTree::Link& link) {
  return absl::StrCat("rank ", link.rank, " on ", link.host);
}

}  // namespace

SocketTree::SocketTree(int rank, int world, const std::vector<Link>& links)
    : rank_(rank), world_(world), process_(getpid()) {
  OpenSockets& open = OpenSockets::Get();
  const std::lock_guard lock(open.mutex);
  for (const Link& link : links) {
    neighbours_.push_back({link});
    open.all.insert(link.socket);
  }
}

SocketTree::~SocketTree() {
  // A forked child has the object, but neither its thread nor its sockets.
  if (process_ != getpid()) {
    std::ignore = thread_.release();
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  for (const Neighbour& neighbour : neighbours_) shutdown(neighbour.socket, SHUT_RDWR);
  if (thread_) thread_->join();
  OpenSockets& open = OpenSockets::Get();
  const std::lock_guard lock(open.mutex);
  for (const Neighbour& neighbour : neighbours_) {
    open.all.erase(neighbour.socket);
    close(neighbour.socket);
  }
}

void SocketTree::Post(std::string own) {
  std::string entry;
  Put<int>({&rank_, 1}, entry);
  Put<char>(own, entry);
  const std::lock_guard lock(mutex_);
  own_ = std::move(entry);
  awaiting_ = true;
  SendUp();
}

std::optional<std::vector<std::string>> SocketTree::Poll() {
  std::unique_lock lock(mutex_);
  delivered_.wait_for(lock, kLongestPoll, [this] { return all_.has_value(); });
  const std::optional<std::string> all = std::exchange(all_, {});
  if (!all) return std::nullopt;
  lock.unlock();
  std::vector<std::string> messages(world_);
  for (std::string_view rest = *all; !rest.empty();) {
    const int rank = Take<int>(rest).at(0);
    const std::vector<char> message = Take<char>(rest);
    messages.at(rank).assign(message.begin(), message.end());
  }
  return messages;
}

void SocketTree::Watch(const Watcher& watcher) {
  watcher_ = watcher;
  thread_ = std::make_unique<std::thread>([this] { Relay(); });
}

void SocketTree::Raise(const Loss& loss) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(raised_, true)) return;
  for (const Neighbour& to : neighbours_) Send(to, loss.cut ? Kind::kCut : Kind::kLoss, loss.cause);
}

void SocketTree::Dismiss() {
  const std::lock_guard lock(mutex_);
  for (const Neighbour& to : neighbours_) Send(to, Kind::kDismissal, "");
}

void SocketTree::Relay() {
  pthread_setname_np(pthread_self(), "freestep-votes");
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::vector<pollfd> sockets;
  sockets.reserve(neighbours_.size());
  for (const Neighbour& neighbour : neighbours_) sockets.push_back({neighbour.socket, POLLIN, 0});
  for (auto next_tick = std::chrono::steady_clock::now();;) {
    poll(sockets.data(), sockets.size(), kTick.count());
    std::optional<Loss> loss;
    for (size_t at = 0; at < sockets.size() && !loss; ++at) {
      if (sockets[at].revents != 0) loss = Receive(neighbours_[at]);
      if (neighbours_[at].closed) sockets[at].fd = -1;
    }
    {
      const std::lock_guard lock(mutex_);
      if (stopping_) return;
      if (!loss) loss = FindAbsentee();
    }
    if (loss) {
      Raise(*loss);
      watcher_.lost(*loss);
    }
    if (const auto now = std::chrono::steady_clock::now(); now >= next_tick) {
      next_tick = now + kTick;
      watcher_.tick();
    }
  }
}

std::optional<Loss> SocketTree::Receive(Neighbour& from) {
  Header header{};
  std::string body;
  const bool whole = Read(from.socket, &header, sizeof header) &&
                     Read(from.socket, body.append(header.bytes, '\0').data(), header.bytes);
  const int error = errno;
  const std::lock_guard lock(mutex_);
  if (!whole) {
    from.closed = true;
    if (from.dismissed) return std::nullopt;
    if (error == 0 || error == ECONNRESET || error == EPIPE) {
      return Loss{NameOf(from) + " crashed or was killed. The cause may be in its own output."};
    }
    return Loss{absl::StrCat(
                    "the link from rank ", rank_, " to ", NameOf(from),
                    " is cut, or that host is down: ", std::generic_category().message(error), "."),
                true};
  }
  switch (const auto kind = static_cast<Kind>(header.kind)) {
    case Kind::kUp:
      from.part = std::move(body);
      SendUp();
      break;
    case Kind::kDown:
      SendDown(std::move(body));
      break;
    case Kind::kDismissal:
      from.dismissed = true;
      break;
    default:
      return Loss{std::move(body), kind == Kind::kCut};
  }
  return std::nullopt;
}

// A rank that has been dismissed may go, unless this one starts another round.
std::optional<Loss> SocketTree::FindAbsentee() {
  for (const Neighbour& neighbour : neighbours_) {
    const bool needed = neighbour.rank < rank_ ? awaiting_ : own_ && !neighbour.part;
    if (neighbour.closed && needed && !raised_) {
      return Loss{NameOf(neighbour) + " exited while others still needed it."};
    }
  }
  return std::nullopt;
}

void SocketTree::SendUp() {
  const auto silent = [this](const Neighbour& each) { return each.rank > rank_ && !each.part; };
  if (!own_ || std::ranges::any_of(neighbours_, silent)) return;
  std::string parts = std::exchange(own_, {}).value_or("");
  for (Neighbour& child : neighbours_) parts += std::exchange(child.part, {}).value_or("");
  if (rank_ == 0) return SendDown(std::move(parts));
  for (const Neighbour& parent : neighbours_) {
    if (parent.rank < rank_) Send(parent, Kind::kUp, parts);
  }
}

void SocketTree::SendDown(std::string all) {
  for (const Neighbour& child : neighbours_) {
    if (child.rank > rank_) Send(child, Kind::kDown, all);
  }
  all_ = std::move(all);
  awaiting_ = false;
  delivered_.notify_one();
}

// The thread that reads the socket notices a failure too.
void SocketTree::Send(const Neighbour& to, Kind kind, const std::string& body) {
  const Header header{static_cast<uint32_t>(kind), static_cast<uint32_t>(body.size())};
  const std::string message =
      std::string(reinterpret_cast<const char*>(&header), sizeof header) + body;
  for (size_t done = 0; done < message.size();) {
    const ssize_t count = send(to.socket, &message[done], message.size() - done, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return;
    done += std::max<ssize_t>(count, 0);
  }
}

}  // namespace freestep::collective
