#include "engine/watchdog/service/wire.h"

#include "engine/error.h"

namespace freestep::watchdog {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Call, number, what, site, bytes, root, route, awaited, age,
                                   route_size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Channel, name, members, on_device, background, between_two,
                                   launched, calls)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Event, age, step, kind, phase, what, site)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Snapshot, job, host, program, rank, world, pid, observing,
                                   strict, stall_seconds, alive, unreachable, silence, ending,
                                   exit_status, signal, exception, finding, report, step,
                                   micro_batch, phase, unit, waited, incomplete, channels,
                                   wait_channel, wait, route, events)

namespace {

constexpr int kProtocol = 1;
constexpr int kDeepest = 8;

}  // namespace

std::string Dump(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string EncodeRanks(const std::vector<Snapshot>& ranks) {
  return Dump({{"protocol", kProtocol}, {"ranks", ranks}});
}

std::vector<Snapshot> DecodeRanks(const std::string& message) {
  const auto check = [](int depth, json::parse_event_t /*event*/, json& value) {
    if (depth > kDeepest) throw Error("a relay's message is nested too deeply");
    // Beyond this, a conversion to an integer would be undefined.
    if (value.is_number_float() && std::abs(value.get<double>()) > 2e9) value = 2e9;
    return true;
  };
  try {
    const json parsed = json::parse(message, check);
    if (parsed.at("protocol") != kProtocol) {
      throw Error("a relay speaks another protocol. Run one version of freestep on all hosts.");
    }
    auto ranks = parsed.at("ranks").get<std::vector<Snapshot>>();
    for (const Snapshot& rank : ranks) Validate(rank);
    return ranks;
  } catch (const json::exception& error) {
    throw Error("a relay's message is malformed: ", error.what());
  }
}

}  // namespace freestep::watchdog
