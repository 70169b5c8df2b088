#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/coordinator/weights.h"
#include "plugin/gradient_sink.h"
#include "plugin/runtime.h"
#include "plugin/shard_tensors.h"
#include "plugin/sharded_parameter.h"

namespace freestep {

// One model under ZeRO-3: turns module calls and uses of weights into the coordinator's events, and
// binds parameters to what it fetched. A parameter is bound only while its block is in use, so
// nothing that Python can observe depends on what happens to be resident. The GIL is its lock.
class ShardedModel : public std::enable_shared_from_this<ShardedModel> {
 public:
  struct Source {
    pybind11::object parameter;
    pybind11::object empty_class;
    std::vector<int64_t> shape;
    at::Tensor shard;
  };

  struct Found {
    std::shared_ptr<ShardedModel> model;
    ParamId param;
  };

  // Collective. Moves each `shard` as ShardTensors says. Gradients of trainable parameters go to
  // `sink`, and all others are dropped.
  static std::shared_ptr<ShardedModel> Adopt(
      std::shared_ptr<Runtime> runtime, std::shared_ptr<const Layout> layout,
      const std::vector<Source>& sources, const std::vector<std::vector<ParamId>>& contiguous,
      Budget budget, const std::shared_ptr<GradientSink>& sink, const std::string& name);

  ShardedModel(const ShardedModel&) = delete;
  ShardedModel& operator=(const ShardedModel&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only a wait for another thread's turn can throw
  ~ShardedModel() { Close(); }

  // Gives the parameters back, empty. The shards stay valid. Waits for no other rank.
  void Close();
  bool open() const { return weights_ != nullptr; }

  // Which open model has `tensor` as a parameter.
  static std::optional<Found> Find(const at::Tensor& tensor);

  // True in a call of a site, a backward pass or the forward of an autograd.Function.
  static bool Computing();

  // Around each call of a site. Exit may come without Enter.
  void Enter(int site);
  void Exit(int site);

  // Calls `function` with all sharded parameters among the arguments bound. With `lend`, they stay
  // resident until the next module call or saved weight: the function hands out a raw pointer.
  static pybind11::object CallWithWeights(const pybind11::object& function,
                                          const pybind11::tuple& args, const pybind11::dict& kwargs,
                                          bool lend);

  // For saved tensors: fetches `unit` if it has been evicted.
  c10::Storage Fetch(UnitId unit);
  // False if the weights have been written since `lease` was taken.
  bool IsCurrent(const Lease& lease) const;
  const Place& place(ParamId param) const { return layout_->places[param]; }
  const ShardedParameter& parameter(ParamId param) const { return params_[param]; }

  // Binds each parameter to a copy of its own, which the caller may change, until Partition.
  void Gather(const std::vector<ParamId>& params);
  // With `write`, collective: each rank first stores its slice of the parameters in its shards.
  void Partition(const std::vector<ParamId>& params, bool write);
  // Empties every parameter. The persistent ones come back with the next call, or BindPersistent.
  void PartitionAll();
  void EvictAll();

  // As in Weights. With `stale_graphs`, a backward pass that needs the old weights is an error.
  void Quiesce(const std::vector<ParamId>& params, const std::string& reason, bool stale_graphs);
  void Publish(const std::string& reason);
  void AbandonWrite();
  void BindPersistent();
  // Raises if other code has given a shard new memory.
  void CheckShards() const;

  const CoordinatorStats& stats() { return weights().coordinator().stats(); }

 private:
  struct Call {
    int site;
    std::thread::id thread;
    std::vector<BlockId> held;
    bool pushed_hooks = false;
  };

  ShardedModel(std::shared_ptr<Runtime> runtime, std::shared_ptr<const Layout> layout);

  Weights& weights();
  // A fetch may give up the GIL while it waits for other ranks. This keeps other threads out.
  std::unique_lock<std::recursive_mutex> TakeTurn();
  void WriteShards(const std::vector<ParamId>& params);
  void NotePass(bool outermost_call);
  void Hold(BlockId block);
  void Release(BlockId block);
  void Bind(BlockId block);
  void BindBlocksInUse();
  void ReleaseLingering();
  void ReleaseLeftovers();
  void EndCall(size_t index);
  c10::Storage StorageOfUnit(UnitId unit);

  std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<const Layout> layout_;
  std::unique_ptr<Weights> weights_;  // null once closed
  std::recursive_mutex turn_;
  std::deque<ShardedParameter> params_;
  ShardTensors shards_;
  std::vector<bool> gathered_;       // by parameter
  std::vector<int> not_gathered_;    // by block
  std::vector<Call> calls_;          // innermost last
  std::vector<BlockId> persistent_;  // held, while they are bound
  std::vector<Buffer> lent_;
  // Still bound after their block's use, because referenced, and the version that they had then.
  std::map<ParamId, uint32_t> lingering_;
  bool persistent_bound_ = false;
};

}  // namespace freestep
