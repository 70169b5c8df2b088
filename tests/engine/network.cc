#include "tests/engine/network.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/transport/collective/host_backend.h"
#include "engine/transport/collective/wire.h"

namespace freestep {

class Network::Mail : public collective::Mail {
 public:
  Mail(Channel& channel, int rank, int world, SimulatedRank& self)
      : channel_(channel), rank_(rank), world_(world), self_(self) {}

  int rank() const override { return rank_; }
  int world() const override { return world_; }

  void Post(std::string own) override {
    EXPECT_EQ(channel_.complete, posted_) << "a round starts before the last has ended";
    std::map<int, std::string>& round = channel_.rounds[static_cast<int>(++posted_)];
    round[rank_] = std::move(own);
    if (std::ssize(round) == world_) ++channel_.complete;
    self_.Yield();
  }

  std::optional<std::vector<std::string>> Poll() override {
    if (channel_.complete < posted_) self_.Sleep(channel_.complete, posted_ - 1);
    std::vector<std::string> messages;
    for (const auto& [rank, message] : channel_.rounds[static_cast<int>(posted_)]) {
      messages.push_back(message);
    }
    return messages;
  }

 private:
  Channel& channel_;
  int rank_;
  int world_;
  SimulatedRank& self_;
  uint32_t posted_ = 0;
};

class Network::Library : public collective::HostBackend {
 public:
  Library(Mail mail, bool accelerator)
      : HostBackend(mail.world(), accelerator), mail_(std::move(mail)) {}

  std::string name() const override { return "simulated"; }

 private:
  void AllGatherNow(const std::byte* own, std::byte* all, int64_t bytes, Check check) override {
    std::vector<std::byte> copies;
    for (int peer = 0; peer < world(); ++peer) copies.insert(copies.end(), own, own + bytes);
    const std::vector<int64_t> sizes(world(), bytes);
    AllToAllNow({copies.data(), sizes}, {all, sizes}, check);
  }

  void AllToAllNow(Parcels sent, Parcels received, Check /*check*/) override {
    std::string own;
    collective::Put<int64_t>(sent.bytes, own);
    own.append(reinterpret_cast<const char*>(sent.data),
               std::reduce(sent.bytes.begin(), sent.bytes.end()));
    mail_.Post(own);
    for (int peer = 0; const std::string& message : mail_.Poll().value_or(std::vector{own})) {
      std::string_view data = message;
      const std::vector<int64_t> sizes = collective::Take<int64_t>(data);
      ASSERT_EQ(sizes[mail_.rank()], received.bytes[peer++]);
      received.data += data.copy(reinterpret_cast<char*>(received.data), sizes[mail_.rank()],
                                 std::reduce(sizes.begin(), sizes.begin() + mail_.rank()));
    }
  }

  Mail mail_;
};

std::unique_ptr<Transport> Network::Connect(int rank, SimulatedRank& self,
                                            std::shared_ptr<collective::Backend> backend) {
  if (!backend) {
    backend = std::make_shared<Library>(Mail(data_, rank, world_, self),
                                        self.device().accelerator() != nullptr);
  }
  const collective::CollectiveTransport::Options options{
      .timeout = Seconds(1), .buffer_bytes = variant_ % 2 == 0 ? 1 : 8192, .least_bucket_numel = 0};
  return std::make_unique<collective::CollectiveTransport>(
      std::make_unique<Mail>(votes_, rank, world_, self), std::move(backend), self.device(), self,
      options);
}

}  // namespace freestep
