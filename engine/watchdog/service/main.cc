// Behind the `freestep` command, which has parsed the options:
//
//   freestep-watch watch LISTEN_HOST LISTEN_PORT RELAY_HOST RELAY_PORT COMMAND
//   freestep-watch status HOST PORT
//   freestep-watch report PATH TRACE
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "engine/error.h"
#include "engine/watchdog/folder.h"
#include "engine/watchdog/service/server.h"
#include "engine/watchdog/service/views.h"
#include "engine/watchdog/wording.h"

namespace freestep::watchdog {
namespace {

namespace fs = std::filesystem;

void Report(const fs::path& path, const std::string& trace) {
  const fs::path whole = fs::weakly_canonical(fs::absolute(path));
  if (fs::is_regular_file(whole)) RecordFile(whole).Read({});
  if (!fs::exists(whole)) {
    throw Error("", path.string(), " does not exist. A job that ends well removes its records.");
  }
  const Job job = LoadJob(fs::is_directory(whole) ? whole : whole.parent_path(), format::kEvents);
  std::cout << AsText(job);
  if (trace.empty()) return;
  FILE* file = std::fopen(trace.c_str(), "wx");
  if (file == nullptr || std::fputs(AsTrace(job).c_str(), file) < 0 || std::fclose(file) != 0) {
    throw Error("cannot write ", trace, ": ", SystemMessage());
  }
}

void Run(const std::vector<std::string>& words) {
  const char* variable = std::getenv("FREESTEP_TOKEN");  // NOLINT(concurrency-mt-unsafe)
  const std::string token = variable != nullptr ? variable : "";
  const auto address = [&](size_t at) { return Address{words[at], std::stoi(words[at + 1])}; };
  if (words.size() == 6 && words[0] == "watch") {
    return Serve({address(1), address(3), words[5], token});
  }
  if (words.size() == 3 && words[0] == "report") return Report(words[1], words[2]);
  if (words.size() != 3 || words[0] != "status") {
    throw Error("run this through the freestep command");
  }
  if (!words[1].empty()) {
    std::cout << Printable(AskStatus(address(1), token));
    return;
  }
  Fleet fleet(RecordRoot());
  fleet.Refresh(0);
  std::cout << AsText(fleet.jobs());
}

}  // namespace
}  // namespace freestep::watchdog

int main(int argc, char** argv) {
  try {
    freestep::watchdog::Run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
