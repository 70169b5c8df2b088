#include "bench/collectives/report.h"

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <print>
#include <ranges>
#include <string_view>
#include <utility>

namespace freestep::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kFixedShare = 0.05;
// Up to this size, the time of a transfer is taken for the fixed cost of any.
constexpr int64_t kTinyBytes = 64 << 10;
// Below this, a model's hooks and allocations cost more than any transport.
constexpr int64_t kLeastNumel = 1 << 18;

// For each operation, the elements of the smallest transfer of which the fixed cost is only a small
// share. Longer ones would mostly cost memory. Null unless a sweep has started at a tiny size.
Json Suggest(const Options& options, const std::vector<Row>& rows, const std::string& transport) {
  Json sizes;
  for (const Operation operation : options.operations) {
    const auto wanted = [&](const Row& row) {
      return row.operation == operation && row.transport == transport;
    };
    const auto curve = rows | std::views::filter(wanted) | std::ranges::to<std::vector>();
    if (curve.size() < 2 || curve[0].bytes > kTinyBytes) continue;
    const auto enough = std::ranges::find_if(
        curve, [&](const Row& row) { return kFixedShare * row.seconds >= curve[0].seconds; });
    if (enough == curve.end()) continue;
    sizes[operation == Operation::kAllGather ? "stage3_prefetch_bucket_size"
                                             : "reduce_bucket_size"] =
        std::max(enough->bytes / SizeOf(options.dtype), kLeastNumel);
  }
  return sizes.is_null() ? sizes : Json{{"zero_optimization", sizes}};
}

}  // namespace

Report::Report(const Options& options, int world, std::vector<std::string> remarks)
    : options_(options), world_(world), remarks_(std::move(remarks)) {
  if (options.json) return;
  for (const std::string& remark : remarks_) std::println("# {}", remark);
  std::println("# iters {}, warmup iters {}, rounds {}, skew {} us, divergence {:g}",
               options.iterations, options.warmups, options.rounds, options.skew_microseconds,
               options.divergence);
}

void Report::Add(const std::vector<Row>& rows) {
  for (const Row& row : rows) {
    const bool first = rows_.empty() || rows_.back().operation != row.operation;
    rows_.push_back(row);
    if (options_.json) continue;
    if (first) {
      std::println("#\n# {}", NameOf(row.operation));
      static constexpr std::string_view kHeading =
          "#{:>11} {:>12} {:>9} {:>16} {:>11} {:>8} {:>8} {:>7}";
      std::println(kHeading, "size", "count", "type", "transport", "time", "algbw", "busbw",
                   "#wrong");
      std::println(kHeading, "(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "");
    }
    std::println("{:12} {:12} {:>9} {:>16} {:11.2f} {:8.2f} {:8.2f} {:>7}", row.bytes, row.count,
                 NameOf(options_.dtype), row.transport, row.seconds * 1e6, row.algbw, row.busbw,
                 row.wrong ? std::to_string(*row.wrong) : "N/A");
  }
  std::fflush(stdout);
}

void Report::Finish() const {
  Json suggestions = Json::object();
  for (const char* transport : {"peer", "collective-nccl", "collective-mpi"}) {
    if (Json config = Suggest(options_, rows_, transport); !config.is_null()) {
      suggestions[transport] = std::move(config);
    }
  }
  if (!options_.json) {
    for (const auto& [transport, config] : suggestions.items()) {
      std::println(
          "#\n# On {}, the fixed cost of a transfer is under {:.0f}% from these sizes on:\n# {}",
          transport, 100 * kFixedShare, config.dump());
    }
    return;
  }
  Json results = Json::array();
  for (const Row& row : rows_) {
    results.push_back({{"operation", NameOf(row.operation)},
                       {"transport", row.transport},
                       {"size", row.bytes},
                       {"count", row.count},
                       {"time_us", row.seconds * 1e6},
                       {"algbw", row.algbw},
                       {"busbw", row.busbw},
                       {"wrong", row.wrong ? Json(*row.wrong) : Json()}});
  }
  const Json all{{"ranks", world_},
                 {"type", NameOf(options_.dtype)},
                 {"skew_us", options_.skew_microseconds},
                 {"divergence", options_.divergence},
                 {"remarks", remarks_},
                 {"results", results},
                 {"suggestions", suggestions}};
  std::println("{}", all.dump(1));
}

}  // namespace freestep::bench
