#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/device/ops.h"

namespace freestep::bench {

enum class Operation : uint8_t { kAllGather, kReduceScatter };

// As nccl-tests has them.
const char* NameOf(Operation operation);
const char* NameOf(DType dtype);

struct Options {
  int64_t min_bytes = int64_t{1} << 10;
  int64_t max_bytes = int64_t{64} << 20;
  int64_t factor = 4;
  int iterations = 20;
  int warmups = 5;
  int rounds = 3;
  DType dtype = DType::kFloat32;
  bool check = true;
  std::vector<Operation> operations{Operation::kAllGather, Operation::kReduceScatter};
  std::vector<std::string> transports;  // none means all that can run
  int ranks = 0;                        // none means that it was not given
  bool on_cpu = false;
  int64_t skew_microseconds = 0;
  double divergence = 0;
  std::vector<int64_t> units;
  std::string model;
  std::string record;
  bool json = false;

  bool Wants(const std::string& transport) const;
  bool replays() const { return !units.empty() || !model.empty() || !record.empty(); }
};

// Throws Error. For --help, it prints the text and exits.
Options ParseOptions(int argc, char** argv);

}  // namespace freestep::bench
