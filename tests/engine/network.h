// What the collective transport needs of a network, in the simulator.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/transport/collective/collective_transport.h"
#include "tests/engine/host_cluster.h"

namespace freestep {

class Network {
 public:
  // `variant` chooses the size of the transport's buffers, which are small so that transfers go in
  // pieces.
  Network(int world, int variant) : world_(world), variant_(variant) {}

  // Without `backend`, data goes through the host, and ranks that make different calls fail the
  // current test.
  std::unique_ptr<Transport> Connect(int rank, SimulatedRank& self,
                                     std::shared_ptr<collective::Backend> backend = nullptr);

 private:
  class Mail;
  class Library;

  struct Channel {
    std::map<int, std::map<int, std::string>> rounds;  // by number and rank
    std::atomic<uint32_t> complete = 0;
  };

  int world_;
  int variant_;
  Channel votes_;
  Channel data_;
};

class HostsOnANetwork : public HostCluster {
 public:
  HostsOnANetwork(int world, int variant) : network_(world, variant) {}

  std::unique_ptr<Transport> Connect(std::shared_ptr<PeerGroup> group,
                                     SimulatedRank& self) override {
    return network_.Connect(group->rank(), self);
  }

 private:
  Network network_;
};

}  // namespace freestep
