#include "bench/collectives/job.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "bench/collectives/gpu.h"
#include "engine/error.h"
#include "engine/transport/collective/socket_tree.h"
#include "engine/transport/peer_group.h"

#ifdef FREESTEP_MPIEXEC
#include <mpi.h>

#include "engine/transport/collective/mpi_backend.h"
#endif

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs yet
namespace freestep::bench {
namespace {

using collective::SocketTree;
using RankMain = std::function<int(Job&)>;

// Other ranks may be waiting for this one, so nothing is unwound.
int RunOrExit(Job::MakeMail make_mail, bool on_mpi, const RankMain& rank_main) {
  Job job(std::move(make_mail), on_mpi);
  try {
    return rank_main(job);
  } catch (const std::exception& error) {
    std::cerr << absl::StrCat("rank ", job.rank(), ": ", error.what(), "\n");
    _exit(1);
  }
}

bool UnderLauncher() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

int AwaitChild() {
  int status = 0;
  wait(&status);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

// CUDA does not survive a fork, so a child asks.
int DefaultRanks(const Options& options) {
  if (fork() == 0) _exit(options.on_cpu ? 0 : CountGpus());
  const int gpus = AwaitChild();
  return gpus > 0 && gpus < 128 ? gpus : 2;
}

int Fork(int world, const RankMain& rank_main) {
  constexpr int kTrees = 3;
  std::vector<std::array<std::vector<SocketTree::Link>, kTrees>> links(world);
  for (int tree = 0; tree < kTrees; ++tree) {
    for (int child = 1; child < world; ++child) {
      std::array<int, 2> ends{};
      if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) {
        throw Error("cannot connect ", world, " ranks: ", SystemMessage());
      }
      links[child][tree].push_back({SocketTree::Parent(child), "this host", ends[0]});
      links[SocketTree::Parent(child)][tree].push_back({child, "this host", ends[1]});
    }
  }
  for (int rank = 0; rank < world; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw Error("cannot start rank ", rank, ": ", SystemMessage());
    if (child > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const auto make_mail = [&, tree = 0]() mutable {
      return std::make_unique<SocketTree>(rank, world, links[rank].at(tree++));
    };
    std::exit(RunOrExit(make_mail, false, rank_main));
  }
  for (int rank = 0; rank < world; ++rank) {
    const int status = AwaitChild();
    if (status > 128) throw Error("a rank was ended by signal ", status - 128);
    if (status != 0) return status;
  }
  return 0;
}

#ifdef FREESTEP_MPIEXEC
[[noreturn]] void StartUnderMpi(int world, char** argv) {
  // Open MPI would refuse root, as in most containers, and more ranks than cores.
  for (const char* name : {"OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM",
                           "OMPI_MCA_rmaps_base_oversubscribe"}) {
    setenv(name, "1", 0);
  }
  setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe", 0);
  const std::string count = std::to_string(world);
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<const char*> words{FREESTEP_MPIEXEC, "-n", count.c_str(), self.c_str()};
  do {
    words.push_back(*++argv);
  } while (*argv != nullptr);
  execv(words[0], const_cast<char**>(words.data()));
  throw Error("cannot run ", words[0], ": ", SystemMessage());
}
#endif

}  // namespace

Job::Job(MakeMail make_mail, bool on_mpi)
    : make_mail_(std::move(make_mail)), mail_(make_mail_()), on_mpi_(on_mpi) {
  // The launcher ends the job if a rank is lost.
  mail_->Watch({[](const Loss&) {}, [] {}});
  const std::vector<std::string> hosts = Exchange(HostIdentity());
  neighbours_ = static_cast<int>(std::ranges::count(hosts, hosts[rank()]));
  local_rank_ = static_cast<int>(std::count(hosts.begin(), hosts.begin() + rank(), hosts[rank()]));
}

std::vector<std::string> Job::Exchange(const std::string& own) {
  mail_->Post(own);
  while (true) {
    if (auto messages = mail_->Poll()) return *std::move(messages);
  }
}

std::vector<double> Job::Exchange(double own) {
  std::vector<double> numbers;
  for (const std::string& message : Exchange({reinterpret_cast<const char*>(&own), sizeof own})) {
    message.copy(reinterpret_cast<char*>(&numbers.emplace_back()), sizeof own);
  }
  return numbers;
}

int RunRanks(const Options& options, [[maybe_unused]] char** argv, const RankMain& rank_main) {
#ifdef FREESTEP_MPIEXEC
  if (UnderLauncher()) {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    const int status = RunOrExit(collective::MakeMpiMail, true, rank_main);
    MPI_Finalize();
    return status;
  }
#endif
  if (UnderLauncher()) {
    throw Error(
        "this was built without MPI. Run it without a launcher, or install MPI's headers "
        "and then freestep again.");
  }
  const int world = options.ranks > 0 ? options.ranks : DefaultRanks(options);
#ifdef FREESTEP_MPIEXEC
  if (options.Wants("mpi") || options.Wants("collective-mpi")) StartUnderMpi(world, argv);
#endif
  return Fork(world, rank_main);
}

}  // namespace freestep::bench
// NOLINTEND(concurrency-mt-unsafe)
