#include "engine/gradients/bucketer.h"

#include <utility>

namespace freestep {
namespace {

// Below this, a bucket costs more in locks and launches than in traffic.
constexpr int64_t kWorthSending = int64_t{1} << 18;

}  // namespace

Bucketer::Bucketer(const Layout& layout, int64_t limit)
    : layout_(layout),
      limit_(limit),
      counters_(layout.units.size()),
      seen_in_call_(layout.places.size(), -1) {}

bool Bucketer::Count(ParamId param) {
  const UnitId unit = layout_.places[param].unit;
  Counter& counter = counters_[unit];
  if (std::exchange(seen_in_call_[param], counter.call) != counter.call) ++counter.seen;
  const bool unit_done = counter.seen == std::ssize(layout_.units[unit].params);
  if (unit_done) counter = {0, counter.call + 1};

  open_numel_ += layout_.model.params[param].numel;
  const bool send = open_numel_ >= limit_ || (unit_done && open_numel_ >= kWorthSending);
  if (send) open_numel_ = 0;
  return send;
}

void Bucketer::EndBackward() {
  open_numel_ = 0;
  for (Counter& counter : counters_) counter = {0, counter.call + 1};
}

}  // namespace freestep
