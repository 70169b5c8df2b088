#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/collectives/options.h"
#include "engine/transport/collective/mail.h"

namespace freestep::bench {

// This process's place among the ranks.
class Job {
 public:
  using MakeMail = std::function<std::unique_ptr<collective::Mail>()>;

  Job(MakeMail make_mail, bool on_mpi);
  ~Job() { mail_->Dismiss(); }

  int rank() const { return mail_->rank(); }
  int world() const { return mail_->world(); }
  bool on_mpi() const { return on_mpi_; }
  // The ranks on this one's host, and those of them that come before it.
  int neighbours() const { return neighbours_; }
  int local_rank() const { return local_rank_; }

  // All are collective. NewMail may be called twice.
  std::unique_ptr<collective::Mail> NewMail() { return make_mail_(); }
  std::vector<std::string> Exchange(const std::string& own);
  std::vector<double> Exchange(double own);

 private:
  MakeMail make_mail_;
  std::unique_ptr<collective::Mail> mail_;
  bool on_mpi_;
  int neighbours_ = 0;
  int local_rank_ = 0;
};

// Runs `rank_main` in this process if an MPI launcher has started it, and else in new ones. Returns
// the exit status. If a rank fails, all end.
int RunRanks(const Options& options, char** argv, const std::function<int(Job&)>& rank_main);

}  // namespace freestep::bench
