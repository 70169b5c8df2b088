#include "tests/engine/simulation.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>

#include "engine/coordinator/weights.h"
#include "engine/gradients/gradients.h"
#include "tests/engine/models.h"

namespace freestep {
namespace {

constexpr int kSteps = 3;

// Small integers, so that every sum is exact in any order.
float WeightValue(ParamId param, int64_t element, int version) {
  return static_cast<float>(1 + param + 64 * element + 8192 * int64_t{version});
}

float* Floats(std::byte* data) { return reinterpret_cast<float*>(data); }

Model RandomModel(Random& random) {
  ModelBuilder builder;
  const ModuleId list = builder.Module(ModelBuilder::kRoot, ModuleKind::kList);
  for (int layers = random.Between(1, 8); layers > 0; --layers) {
    const ModuleId layer = builder.Module(list);
    for (int params = random.Between(1, 4); params > 0; --params) {
      const ParamId param = builder.Linear(layer, random.OneIn(4) ? 1 : random.Between(2, 60));
      builder.info(param).trainable = param == 0 || !random.OneIn(3);
      builder.info(param).persistent = random.OneIn(6);
      if (random.OneIn(10)) builder.Tie(layer, random.Between(0, param));
    }
  }
  return builder.model();
}

// What all ranks agree on, and the truth that they are checked against.
struct Job {
  Job(int world, Random& random)
      : world(world),
        budget{random.Between(0, 400), random.Between(0, 200)},
        layout(std::make_shared<Layout>(BuildLayout(RandomModel(random), budget.resident))),
        bucket(random.Between(1, 150)),
        summing(random.OneIn(3) ? Summing::kLocally : Summing::kAtOwners),
        flat(random.OneIn(2)),
        offload(random.OneIn(4)),
        offload_optimizer(bucket % 3 == 0),
        groups(random.Between(1, 2)) {
    for (ParamId param = 0; param < std::ssize(layout->places); ++param) {
      for (auto& step : sums) step.emplace_back(numel(param));
      if (!layout->model.params[param].trainable) continue;
      FlatGroup& group = random.Of(groups);
      group.params.push_back(param);
      group.offsets.push_back(group.partition + random.Between(0, 2));
      group.partition = group.offsets.back() + numel(param);
    }
    for (FlatGroup& group : groups) {
      group.partition = (group.partition + world - 1) / world;
      trainable.insert(trainable.end(), group.params.begin(), group.params.end());
    }
  }

  int64_t numel(ParamId param) const { return layout->model.params[param].numel; }
  int64_t shard_numel(ParamId param) const { return (numel(param) + world - 1) / world; }

  SumPlan Plan(int rank) const {
    SumPlan plan = flat ? PlanFlat(layout->model, groups, summing, rank, world)
                        : PlanStriped(layout->model, trainable, summing, rank, world);
    plan.offload = offload_optimizer;
    return plan;
  }

  std::vector<float> ExpectedPartition(int step, int rank) const {
    std::vector<float> partition;
    const auto append_range = [&](std::vector<float> whole, int64_t range) {
      whole.resize(range * world);
      partition.insert(partition.end(), whole.begin() + rank * range,
                       whole.begin() + (rank + 1) * range);
    };
    for (const FlatGroup& group : groups) {
      std::vector<float> whole;
      for (size_t at = 0; at < group.params.size(); ++at) {
        const std::vector<float>& sum = sums[step][group.params[at]];
        if (!flat) append_range(sum, shard_numel(group.params[at]));
        whole.resize(group.offsets[at]);
        whole.insert(whole.end(), sum.begin(), sum.end());
      }
      if (flat) append_range(whole, group.partition);
    }
    return partition;
  }

  int world;
  Budget budget;
  std::shared_ptr<const Layout> layout;
  int bucket;
  Summing summing;
  bool flat;
  bool offload;
  bool offload_optimizer;
  std::vector<FlatGroup> groups;
  std::vector<ParamId> trainable;
  std::array<std::vector<std::vector<float>>, kSteps> sums;  // by step, parameter and element
};

class Trainer {
 public:
  Trainer(Job& job, SimulatedRank& self, Transport& transport, uint64_t seed, Coverage& coverage)
      : job_(job),
        layout_(*job.layout),
        self_(self),
        device_(self.device()),
        transport_(transport),
        rank_(transport.rank()),
        random_(seed),
        coverage_(coverage),
        weights_(Weights::Create(job.layout, {"a", job.budget, {job.trainable}, job.offload},
                                 device_, transport)),
        gradients_(
            Gradients::Create(job.layout, job.Plan(rank_), job.bucket, "a", device_, transport)) {}

  void Run() {
    for (ParamId param = 0; param < std::ssize(layout_.places); ++param) WriteShard(param);
    weights_->Publish("set-up");
    for (BlockId block = 0; block < std::ssize(layout_.blocks); ++block) {
      if (layout_.blocks[block].persistent) Acquire(block);
    }
    while (step_ < kSteps) {
      for (int batches = random_.Between(0, 2); batches > 0; --batches) MicroBatch();
      // As when a trainer averages the loss.
      transport_.Gate(all_reduce_);
      self_.Collective();
      if (random_.OneIn(2)) MicroBatch();
      Step();
    }
    // Some ranks leave while others still evaluate.
    if (random_.OneIn(2)) Forward(Pass::kInference);
    device_.compute().Synchronize();
    const CoordinatorStats& stats = weights_->coordinator().stats();
    coverage_.over_budget += stats.over_budget;
  }

 private:
  void MicroBatch() {
    const bool training = !random_.OneIn(4);
    std::vector<BlockId> route = Forward(training ? Pass::kForward : Pass::kInference);
    if (random_.OneIn(4)) Gather(random_.Between(0, static_cast<int>(layout_.places.size()) - 1));
    if (training) Backward(route);
    if (random_.OneIn(2)) views_.clear();
    if (random_.OneIn(10)) weights_->EvictIdle();
  }

  // Mostly in order, so that there is something to predict, with layers skipped, repeated and
  // nested.
  std::vector<BlockId> Forward(Pass pass) {
    weights_->BeginPass(pass);
    std::vector<BlockId> route;
    std::vector<BlockId> open;
    const int last = static_cast<int>(layout_.blocks.size()) - 1;
    for (BlockId next = 0; next <= last; ++next) {
      if (random_.OneIn(4)) continue;
      const BlockId block = random_.OneIn(5) ? random_.Between(0, last) : next;
      Acquire(block);
      route.push_back(block);
      open.push_back(block);
      if (random_.OneIn(8)) KeepView(block);
      while (!open.empty() && !random_.OneIn(5)) {
        Release(open.back());
        open.pop_back();
      }
    }
    for (const BlockId block : open) Release(block);
    return route;
  }

  void Backward(std::vector<BlockId>& route) {
    weights_->BeginPass(Pass::kBackward);
    std::ranges::reverse(route);
    for (const BlockId block : route) {
      Acquire(block);
      Release(block);
      for (const UnitId unit : layout_.blocks[block].units) {
        for (const ParamId param : layout_.units[unit].params) {
          if (layout_.model.params[param].trainable && !random_.OneIn(6)) AddGradient(param);
        }
      }
    }
    // An exception in backward skips this.
    if (!random_.OneIn(8)) gradients_->EndBackward();
  }

  void Step() {
    const Buffer partition = gradients_->Settle();
    const auto check = [this, step = step_, data = Floats(partition.get())] {
      const std::vector<float> actual(data, data + gradients_->partition_numel());
      EXPECT_EQ(actual, job_.ExpectedPartition(step, rank_)) << "step " << step;
    };
    if (job_.offload_optimizer) {
      check();
    } else {
      self_.Compute(Reads(partition.get(), gradients_->partition_numel() * 4), check);
    }
    self_.Yield();
    weights_->Quiesce(job_.trainable, "the step");
    ++step_;
    for (const ParamId param : job_.trainable) WriteShard(param);
    if (step_ % 2 == 0) gradients_->Clear();
    weights_->Publish("the step");
    if (step_ % 2 != 0) gradients_->Clear();
    for (const View& view : views_) Check(view.param, view.data.get(), view.version);
    for (const BlockId block : held_) CheckBlock(block);
  }

  int Version(ParamId param) const { return layout_.model.params[param].trainable ? step_ : 0; }

  void WriteShard(ParamId param) {
    self_.Yield();
    const int64_t count = job_.shard_numel(param);
    std::byte* shard = weights_->shard(param).get();
    const auto write = [=, first = rank_ * count, version = Version(param)] {
      for (int64_t at = 0; at < count; ++at) {
        Floats(shard)[at] = WeightValue(param, first + at, version);
      }
    };
    if (job_.offload) {
      write();
    } else {
      self_.Compute(Writes(shard, count * 4), write);
    }
  }

  void Acquire(BlockId block) {
    self_.Yield();
    const int64_t before = Resident();
    const bool missing = !weights_->buffer(layout_.blocks[block].units[0]);
    if (!seen_.insert({block, step_}).second && missing) ++coverage_.evicted_and_fetched_again;
    weights_->Acquire(block);
    held_.insert(block);
    CheckBlock(block);
    if (Resident() > before) CheckBudget();
  }

  void Release(BlockId block) {
    CheckBlock(block);
    weights_->Release(block);
    held_.erase(held_.find(block));
  }

  // A tensor that outlives its module's call.
  void KeepView(BlockId block) {
    const UnitId unit = random_.Of(layout_.blocks[block].units);
    const ParamId param = layout_.units[unit].params[0];
    views_.push_back({param, weights_->buffer(unit), Version(param)});
  }

  int64_t Resident(BlockId block) const {
    int64_t numel = 0;
    for (const UnitId unit : layout_.blocks[block].units) {
      if (weights_->buffer(unit)) numel += layout_.units[unit].numel;
    }
    return layout_.blocks[block].persistent ? 0 : numel;
  }

  int64_t Resident() const {
    int64_t numel = 0;
    for (BlockId block = 0; block < std::ssize(layout_.blocks); ++block) numel += Resident(block);
    return numel;
  }

  // After a fetch: within the budget, or else nothing is there but what is in use and one prefetch.
  void CheckBudget() const {
    std::set<BlockId> needed(held_.begin(), held_.end());
    for (const View& view : views_) needed.insert(layout_.BlockOf(view.param));
    int spare = 0;
    for (BlockId block = 0; block < std::ssize(layout_.blocks); ++block) {
      if (!needed.contains(block) && Resident(block) > 0) ++spare;
    }
    EXPECT_TRUE(Resident() <= job_.budget.resident || spare <= 1)
        << Resident() << " elements, " << spare << " blocks unused";
  }

  void CheckBlock(BlockId block) {
    for (const UnitId unit : layout_.blocks[block].units) {
      for (const ParamId param : layout_.units[unit].params) {
        Check(param, weights_->buffer(unit).get() + layout_.places[param].offset, Version(param));
      }
    }
  }

  // Like a kernel, it reads whenever the compute stream gets there, and keeps nothing alive.
  void Check(ParamId param, std::byte* data, int version) {
    ++coverage_.reads;
    self_.Compute(Reads(data, job_.numel(param) * 4), [=, numel = job_.numel(param)] {
      for (int64_t at = 0; at < numel; ++at) {
        ASSERT_EQ(Floats(data)[at], WeightValue(param, at, version)) << "parameter " << param;
      }
    });
  }

  void Gather(ParamId param) {
    const Buffer copy = device_.Allocate(job_.numel(param) * 4);
    weights_->Gather(param, copy.get());
    Check(param, copy.get(), Version(param));
  }

  void AddGradient(ParamId param) {
    self_.Yield();
    ++coverage_.gradients;
    const int64_t numel = job_.numel(param);
    const int base = random_.Between(1, 100);
    for (int64_t at = 0; at < numel; ++at) {
      job_.sums[step_][param][at] += static_cast<float>(base + at) / 2;
    }
    const Buffer gradient = device_.Allocate(numel * 4);
    self_.Compute(Writes(gradient.get(), numel * 4), [=, data = Floats(gradient.get())] {
      for (int64_t at = 0; at < numel; ++at) data[at] = static_cast<float>(base + at);
    });
    gradients_->Add({param, gradient, DType::kFloat32, 0.5});
  }

  struct View {
    ParamId param;
    Buffer data;
    int version;
  };

  Job& job_;
  const Layout& layout_;
  SimulatedRank& self_;
  Device& device_;
  Transport& transport_;
  int rank_;
  Random random_;
  Coverage& coverage_;
  std::unique_ptr<Weights> weights_;
  std::unique_ptr<Gradients> gradients_;
  const ForeignCall all_reduce_{{"an all-reduce"}, "all", job_.world};
  int step_ = 0;
  std::multiset<BlockId> held_;
  std::set<std::pair<BlockId, int>> seen_;
  std::vector<View> views_;
};

}  // namespace

void Simulate(int world, uint64_t seed, Backend& backend, Coverage& coverage) {
  Random random(seed);
  Job job(world, random);
  SimulateRanks(world, seed, backend, [&](SimulatedRank& self, Transport& transport) {
    Trainer(job, self, transport, seed * 100 + transport.rank(), coverage).Run();
  });
}

}  // namespace freestep
