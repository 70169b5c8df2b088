#include "engine/transport/collective/order.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace freestep::collective {

Order::Order(int items, bool backward) : nodes_(size_t{2} * items), successors_(nodes_.size()) {
  std::ranges::iota(nodes_, 0);
  if (backward) {
    std::reverse(nodes_.begin(), nodes_.begin() + items);
    std::reverse(nodes_.begin() + items, nodes_.end());
  }
  places_ = nodes_;
}

void Order::Learn(int from, int to) {
  const int first = place(to);
  const int last = place(from);
  if (std::ranges::contains(successors_[from], to)) return;
  if (first <= last) {
    // `to`, and all between the two that must follow it, move behind `from`.
    std::set<int> moved{to};
    for (int at = first; at < last; ++at) {
      const std::vector<int>& next = successors_[nodes_[at]];
      if (moved.contains(nodes_[at])) moved.insert(next.begin(), next.end());
    }
    if (moved.contains(from)) return;
    std::stable_partition(nodes_.begin() + first, nodes_.begin() + last + 1,
                          [&](int node) { return !moved.contains(node); });
    for (int at = first; at <= last; ++at) places_[nodes_[at]] = at;
  }
  successors_[from].push_back(to);
}

}  // namespace freestep::collective
