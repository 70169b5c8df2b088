#pragma once

#include <vector>

namespace freestep::collective {

// One order of a pass's nodes, learned from what ranks run. A model need not run its modules in the
// order in which it has registered them, and a rank that skips some must wait where the others will
// join it.
class Order {
 public:
  // At first the items are in the order of their indices, or with `backward` in the reverse.
  Order(int items, bool backward);

  // Puts `from` before `to`, unless that contradicts what has been learned.
  void Learn(int from, int to);

  int place(int node) const { return places_.at(node); }

 private:
  std::vector<int> nodes_;   // by place
  std::vector<int> places_;  // by node
  std::vector<std::vector<int>> successors_;
};

}  // namespace freestep::collective
