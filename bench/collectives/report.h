#pragma once

#include <string>
#include <vector>

#include "bench/collectives/measure.h"

namespace freestep::bench {

// Prints a table as the rows come, or JSON at the end.
class Report {
 public:
  Report(const Options& options, int world, std::vector<std::string> remarks);

  void Add(const std::vector<Row>& rows);
  void Finish() const;

 private:
  const Options& options_;
  int world_;
  std::vector<std::string> remarks_;
  std::vector<Row> rows_;
};

}  // namespace freestep::bench
