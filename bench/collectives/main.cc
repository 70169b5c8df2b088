// freestep-bench. It needs neither Python nor torch.
#include <algorithm>
#include <iostream>
#include <optional>

#include "bench/collectives/field.h"
#include "bench/collectives/report.h"

namespace freestep::bench {
namespace {

int RunRank(const Options& options, Job& job) {
  const std::vector<Workload> workloads = PlanWorkloads(options, job.world());
  // After an error it is left as it is, since its end would wait for the other ranks.
  auto* field = new Field(options, job);
  std::optional<Report> report;
  if (job.rank() == 0) report.emplace(options, job.world(), field->remarks());
  bool right = true;
  for (const Workload& workload : workloads) {
    const std::vector<Row> rows = Measure(options, job, workload, field->contenders());
    right &= std::ranges::all_of(rows, [](const Row& row) { return row.wrong.value_or(0) == 0; });
    if (report) report->Add(rows);
  }
  if (report) report->Finish();
  std::fflush(stdout);
  job.Exchange("");
  delete field;
  return right ? 0 : 1;
}

}  // namespace
}  // namespace freestep::bench

int main(int argc, char** argv) {
  namespace bench = freestep::bench;
  try {
    const bench::Options options = bench::ParseOptions(argc, argv);
    // Bad input is told once, before any rank starts.
    bench::PlanWorkloads(options, 1);
    return bench::RunRanks(options, argv,
                           [&](bench::Job& job) { return bench::RunRank(options, job); });
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
