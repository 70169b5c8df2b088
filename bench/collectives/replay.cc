#include "bench/collectives/replay.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <list>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "engine/error.h"
#include "engine/watchdog/folder.h"

namespace freestep::bench {
namespace {

namespace fs = std::filesystem;

// The format's own limit.
constexpr uint64_t kLongestHeader = 100'000'000;
constexpr double kMostElements = 1e12;

// ("model.layers.", 3) of "model.layers.3.mlp.up.weight", and ("lm_head.", 0) of "lm_head.weight".
std::pair<std::string, int> UnitOf(const std::string& tensor) {
  const std::vector<std::string> parts = absl::StrSplit(tensor, '.');
  std::string prefix;
  for (size_t at = 0; at + 1 < parts.size(); ++at) {
    if (int number = 0; absl::SimpleAtoi(parts[at], &number)) return {prefix, number};
    prefix += parts[at] + ".";
  }
  return {prefix, 0};
}

void ReadHeader(const fs::path& path, std::map<std::pair<std::string, int>, Replayed>& units) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot read ", path.string(), ": ", SystemMessage());
  uint64_t bytes = 0;
  file.read(reinterpret_cast<char*>(&bytes), sizeof bytes);
  std::string text(bytes <= kLongestHeader ? bytes : 0, '\0');
  file.read(text.data(), std::ssize(text));
  try {
    const auto header = nlohmann::json::parse(text);
    for (const auto& [name, tensor] : header.items()) {
      if (name == "__metadata__") continue;
      double numel = 1;
      for (const double size : tensor.at("shape").get<std::vector<double>>()) numel *= size;
      if (numel > kMostElements) throw Error("", path.string(), " has too large a tensor");
      if (numel >= 1) units[UnitOf(name)].numels.push_back(static_cast<int64_t>(numel));
    }
  } catch (const nlohmann::json::exception&) {
    throw Error("", path.string(), " is not a whole safetensors file");
  }
}

}  // namespace

std::vector<Replayed> ReadModel(const fs::path& path) {
  std::set<fs::path> files{path};
  if (fs::is_directory(path)) {
    files = {fs::directory_iterator(path), {}};
    std::erase_if(files, [](const fs::path& file) { return file.extension() != ".safetensors"; });
    if (files.empty()) throw Error("there is no .safetensors file in ", path.string());
  }
  std::map<std::pair<std::string, int>, Replayed> by_name;
  for (const fs::path& file : files) ReadHeader(file, by_name);
  std::vector<Replayed> units;
  units.reserve(by_name.size());
  for (auto& [name, unit] : by_name) units.push_back(std::move(unit));
  return units;
}

std::vector<Replayed> ReadRecord(const fs::path& path, Operation operation, DType dtype) {
  const std::vector<watchdog::Snapshot> ranks =
      watchdog::ReadJob(fs::is_regular_file(path) ? fs::absolute(path).parent_path() : path,
                        {.events = watchdog::format::kEvents});
  if (ranks.empty()) throw Error("there is no flight record in ", path.string());
  const int64_t step = std::ranges::min(ranks, {}, &watchdog::Snapshot::step).step - 1;
  if (step < 1) throw Error("the job in ", path.string(), " has not finished a step");

  const char* verb = operation == Operation::kAllGather ? "freestep: fetch " : "freestep: add ";
  std::list<Replayed> all;
  std::map<std::pair<std::string, int>, std::list<Replayed>::iterator>
      known;  // by label and repeat
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    std::map<std::string, int> repeats;
    auto place = all.begin();
    for (const watchdog::Event& event : ranks[rank].events) {
      if (event.step != step || event.bytes == 0 || !event.what.starts_with(verb)) continue;
      const auto [entry, is_new] = known.try_emplace({event.what, repeats[event.what]++});
      if (is_new) {
        const int64_t numel = (event.bytes + SizeOf(dtype) - 1) / SizeOf(dtype);
        entry->second = all.insert(place, {{numel}, std::vector<bool>(ranks.size())});
      }
      entry->second->needed[rank] = true;
      place = std::next(entry->second);
    }
  }
  return {all.begin(), all.end()};
}

}  // namespace freestep::bench
