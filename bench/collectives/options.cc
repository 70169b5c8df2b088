#include "bench/collectives/options.h"

#include <getopt.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/error.h"

namespace freestep::bench {
namespace {

constexpr const char* kHelp =
    R"(usage: freestep bench [OPTION...], or mpirun ... freestep-bench [OPTION...]

Times all-gather and reduce-scatter on freestep's transports, on raw MPI and NCCL, and a plain copy.

As in nccl-tests:
  -b, --minbytes SIZE      the first size, such as 1K (the default), 16M or 1G
  -e, --maxbytes SIZE      the last (64M)
  -f, --stepfactor N       from one size to the next (4)
  -n, --iters N            timed iterations (20)
  -w, --warmup_iters N     untimed ones before them (5)
  -d, --datatype TYPE      float, half or bfloat16 (float)
  -c, --check 0|1          count wrong elements (1)

What to run:
  --ranks N                start so many ranks on this host (one for each GPU, or else 2)
  --cpu                    use no GPU
  --operations LIST        of all_gather and reduce_scatter (both)
  --transports LIST        of peer, collective-nccl, nccl, collective-mpi, mpi and copy (all that can run)
  --rounds N               take the median of so many runs, with the transports in turn (3)
  --json                   print JSON in place of the table

Uneven ranks:
  --skew MICROSECONDS      before each transfer, one rank at random is late by so much
  --divergence FRACTION    each rank does without this share of the transfers; MPI and NCCL still make them all

In place of the sizes, time one pass over:
  --units LIST             these sizes, such as 600M,28x230M
  --model PATH             the layers in a .safetensors file, or in a folder of them
  --record PATH            each rank's last whole step in a job's flight records
)";

constexpr int64_t kMostBytes = int64_t{1} << 40;
constexpr int kMostRanks = 1024;
constexpr int kMostRepeats = 100'000;

int64_t Number(const std::string& text, int64_t least, int64_t most) {
  int64_t number = 0;
  if (!absl::SimpleAtoi(text, &number) || number < least || number > most) {
    throw Error("it must be a whole number from ", least, " to ", most);
  }
  return number;
}

int Count(const std::string& text, int least, int most = kMostRepeats) {
  return static_cast<int>(Number(text, least, most));
}

int64_t Size(std::string text) {
  const size_t suffix =
      std::string("KMG").find(absl::ascii_toupper(text.empty() ? 0 : text.back()));
  const int shift = suffix == std::string::npos ? 0 : 10 * static_cast<int>(suffix + 1);
  if (shift > 0) text.pop_back();
  double number = 0;
  const bool parsed = absl::SimpleAtod(text, &number);
  number *= 1 << shift;
  if (parsed && number >= 1 && number <= kMostBytes) return static_cast<int64_t>(number);
  throw Error("it must be a size such as 512, 64K or 1.5G, up to 1024G");
}

size_t Choice(const std::string& text, const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, text);
  if (found == choices.end()) throw Error("the choices are ", absl::StrJoin(choices, ", "));
  return found - choices.begin();
}

std::vector<std::string> List(const std::string& text) { return absl::StrSplit(text, ','); }

std::vector<int64_t> Units(const std::string& text) {
  std::vector<int64_t> units;
  for (const std::string& entry : List(text)) {
    const std::vector<std::string> parts = absl::StrSplit(entry, absl::MaxSplits('x', 1));
    units.insert(units.end(), parts.size() == 1 ? 1 : Count(parts[0], 1), Size(parts.back()));
  }
  return units;
}

// Capital letters stand for the options that have no short form.
void Set(Options& options, int letter, const std::string& text) {
  switch (letter) {
    case 'b':
      options.min_bytes = Size(text);
      break;
    case 'e':
      options.max_bytes = Size(text);
      break;
    case 'f':
      options.factor = Number(text, 2, 1 << 20);
      break;
    case 'n':
      options.iterations = Count(text, 1);
      break;
    case 'w':
      options.warmups = Count(text, 0);
      break;
    case 'd':
      options.dtype = static_cast<DType>(Choice(text, {"float", "bfloat16", "half"}));
      break;
    case 'c':
      options.check = Count(text, 0) > 0;
      break;
    case 'R':
      options.ranks = Count(text, 1, kMostRanks);
      break;
    case 'C':
      options.on_cpu = true;
      break;
    case 'O':
      options.operations.clear();
      for (const std::string& name : List(text)) {
        options.operations.push_back(
            static_cast<Operation>(Choice(name, {"all_gather", "reduce_scatter"})));
      }
      break;
    case 'T':
      options.transports = List(text);
      for (const std::string& name : options.transports) {
        Choice(name, {"peer", "collective-nccl", "nccl", "collective-mpi", "mpi", "copy"});
      }
      break;
    case 'N':
      options.rounds = Count(text, 1);
      break;
    case 'J':
      options.json = true;
      break;
    case 'S':
      options.skew_microseconds = Number(text, 0, 10'000'000);
      break;
    case 'D':
      if (!absl::SimpleAtod(text, &options.divergence) ||
          !(options.divergence >= 0 && options.divergence < 1)) {  // NOLINT(*-boolean-expr): NaN
        throw Error("it must be at least 0 and less than 1");
      }
      break;
    case 'U':
      options.units = Units(text);
      break;
    case 'M':
      options.model = text;
      break;
    case 'F':
      options.record = text;
      break;
    default:
      std::fputs(kHelp, stdout);
      std::exit(0);  // NOLINT(concurrency-mt-unsafe)
  }
}

}  // namespace

const char* NameOf(Operation operation) {
  return operation == Operation::kAllGather ? "all_gather" : "reduce_scatter";
}

const char* NameOf(DType dtype) {
  return std::array{"float", "bfloat16", "half"}.at(std::to_underlying(dtype));
}

bool Options::Wants(const std::string& transport) const {
  return transports.empty() || std::ranges::contains(transports, transport);
}

Options ParseOptions(int argc, char** argv) {
  const std::vector<option> known{
      {"minbytes", 1, nullptr, 'b'},     {"maxbytes", 1, nullptr, 'e'},
      {"stepfactor", 1, nullptr, 'f'},   {"iters", 1, nullptr, 'n'},
      {"warmup_iters", 1, nullptr, 'w'}, {"datatype", 1, nullptr, 'd'},
      {"check", 1, nullptr, 'c'},        {"ranks", 1, nullptr, 'R'},
      {"cpu", 0, nullptr, 'C'},          {"operations", 1, nullptr, 'O'},
      {"transports", 1, nullptr, 'T'},   {"rounds", 1, nullptr, 'N'},
      {"json", 0, nullptr, 'J'},         {"skew", 1, nullptr, 'S'},
      {"divergence", 1, nullptr, 'D'},   {"units", 1, nullptr, 'U'},
      {"model", 1, nullptr, 'M'},        {"record", 1, nullptr, 'F'},
      {"help", 0, nullptr, 'h'},         {}};
  Options options;
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  const auto next = [&] { return getopt_long(argc, argv, "b:e:f:n:w:d:c:h", known.data(), {}); };
  for (int letter = next(); letter != -1; letter = next()) {
    if (letter == '?') throw Error("--help lists the options");
    const std::string text = optarg != nullptr ? optarg : "";
    try {
      Set(options, letter, text);
    } catch (const Error& error) {
      throw Error("--", std::ranges::find(known, letter, &option::val)->name, " is \"", text,
                  "\", but ", error.cause());
    }
  }
  if (optind < argc) throw Error("unexpected argument \"", argv[optind], "\"");
  if (options.min_bytes > options.max_bytes) throw Error("--minbytes is more than --maxbytes");
  if (std::ranges::count(
          std::array{options.units.empty(), options.model.empty(), options.record.empty()}, false) >
      1) {
    throw Error("give only one of --units, --model and --record");
  }
  return options;
}

}  // namespace freestep::bench
