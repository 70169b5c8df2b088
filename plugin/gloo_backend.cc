#include "plugin/gloo_backend.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <chrono>
#include <future>
#include <numeric>
#include <thread>
#include <utility>

#include "engine/error.h"
#include "engine/transport/collective/host_backend.h"

namespace freestep {
namespace {

constexpr std::chrono::milliseconds kPoll(50);

at::Tensor Bytes(const std::byte* data, int64_t count) {
  return at::from_blob(const_cast<std::byte*>(data), {count}, at::kByte);
}

class GlooBackend : public collective::HostBackend {
 public:
  GlooBackend(c10::intrusive_ptr<c10d::Backend> gloo, bool accelerator)
      : HostBackend(gloo->getSize(), accelerator), gloo_(std::move(gloo)) {}

  std::string name() const override { return "Gloo"; }
  // Its worker thread cannot be stopped.
  bool outlives_failure() const override { return true; }

 private:
  void AllGatherNow(const std::byte* own, std::byte* all, int64_t bytes, Check check) override {
    Run(check, [&] {
      at::Tensor input = Bytes(own, bytes);
      at::Tensor output = Bytes(all, bytes * world());
      return gloo_->_allgather_base(output, input);
    });
  }

  void AllToAllNow(Parcels sent, Parcels received, Check check) override {
    Run(check, [&] {
      std::vector<int64_t> out(sent.bytes.begin(), sent.bytes.end());
      std::vector<int64_t> in(received.bytes.begin(), received.bytes.end());
      at::Tensor input = Bytes(sent.data, std::reduce(out.begin(), out.end()));
      at::Tensor output = Bytes(received.data, std::reduce(in.begin(), in.end()));
      return gloo_->alltoall_base(output, input, in, out);
    });
  }

  static void Run(Check check, absl::FunctionRef<c10::intrusive_ptr<c10d::Work>()> start) {
    const auto ended = std::make_shared<std::promise<void>>();
    const std::future<void> end = ended->get_future();
    c10::intrusive_ptr<c10d::Work> work;
    {
      // The worker inherits this thread's state, and with it any dispatch mode of the model's.
      const c10::InferenceMode plain_tensors;
      const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
      work = start();
    }
    work->getFuture()->addCallback([ended](c10::ivalue::Future&) { ended->set_value(); }, false);
    while (end.wait_for(kPoll) != std::future_status::ready) check();
    try {
      work->wait();
    } catch (const std::exception& error) {
      // A connection that has closed is a symptom, and news of the cause is on its way.
      for (int polls = 0; polls < 20; ++polls) {
        check();
        std::this_thread::sleep_for(kPoll);
      }
      throw Error("Gloo failed: ", error.what());
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace

std::shared_ptr<collective::Backend> MakeGlooBackend(c10::intrusive_ptr<c10d::Backend> gloo,
                                                     bool accelerator) {
  return std::make_shared<GlooBackend>(std::move(gloo), accelerator);
}

}  // namespace freestep
