#include "engine/transport/collective/collective_transport.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "engine/transport/collective/wire.h"

namespace freestep::collective {
namespace {

// A GPU's network needs long messages. A CPU gains more from buffers that stay in its cache.
constexpr int64_t kAcceleratorBufferBytes = int64_t{64} << 20;
constexpr int64_t kHostBufferBytes = int64_t{8} << 20;

// The same in every process of one build.
uint64_t DigestOf(const std::string& text) { return std::hash<std::string>()(text); }

uint64_t DigestOf(const Catalog& catalog) {
  uint64_t digest = 0;
  for (const std::vector<Range>& ranges : catalog) {
    digest = Mix(digest, ranges.size());
    for (const Range& range : ranges) digest = Mix(Mix(digest, range.offset), range.bytes);
  }
  return digest;
}

}  // namespace

// Regions end on any thread, also after the transport.
struct CollectiveTransport::Dropped {
  std::mutex mutex;
  std::vector<int> regions;
};

class CollectiveTransport::Handle : public Region {
 public:
  static const Handle& Of(const Region& region) { return static_cast<const Handle&>(region); }

  Handle(int id, std::shared_ptr<Store> store, std::shared_ptr<Dropped> dropped)
      : id_(id), store_(std::move(store)), dropped_(std::move(dropped)) {}
  ~Handle() override {
    const std::lock_guard lock(dropped_->mutex);
    dropped_->regions.push_back(id_);
  }

  std::byte* local() const override { return store_->memory.get(); }
  std::byte* offloaded() const override { return store_->pinned; }
  int id() const { return id_; }
  const Store& store() const { return *store_; }

 private:
  int id_;
  std::shared_ptr<Store> store_;
  std::shared_ptr<Dropped> dropped_;
};

// One of this rank's requests.
class CollectiveTransport::Ticket : public Event {
 public:
  Ticket(CollectiveTransport& transport, std::string label)
      : transport(transport), label(std::move(label)) {}

  bool Done() override {
    const auto lock = transport.Lock();
    return launched && launched->Done();
  }

  void Wait() override {
    // After a failure too, the caller is about to free what the stream may still be using.
    absl::Cleanup stop = [this] { transport.mover_->stream().Record()->Finish(); };
    transport.Run({Doing()}, [this] {
      transport.Drive(*this);
      transport.link_.Wait(*launched);
    });
    std::move(stop).Cancel();
  }

  // "the fetch of layers.3" for "freestep: fetch layers.3".
  std::string Doing() const {
    const std::string action = label.substr(label.find(' ') + 1);
    const size_t verb = std::min(action.find(' '), action.size());
    return "the " + action.substr(0, verb) + " of" + action.substr(verb);
  }

  CollectiveTransport& transport;
  std::string label;
  int64_t serial = 0;
  std::shared_ptr<Event> ready;
  std::shared_ptr<Event> launched;
  std::vector<Segment> table;
  std::byte* to = nullptr;
  int64_t fetched_bytes = 0;
  std::vector<Contribution> parts;
};

CollectiveTransport::CollectiveTransport(std::unique_ptr<Mail> mail,
                                         std::shared_ptr<Backend> backend, Device& device,
                                         Scheduler& scheduler, const Options& options,
                                         std::unique_ptr<Observer> observer)
    : device_(device),
      scheduler_(scheduler),
      observer_(std::move(observer)),
      least_bucket_numel_(options.least_bucket_numel),
      backend_(std::move(backend)),
      link_(std::move(mail), backend_, scheduler, *observer_, options.timeout),
      dropped_(std::make_shared<Dropped>()),
      agreement_(world()) {
  int64_t bytes = device.accelerator() != nullptr ? kAcceleratorBufferBytes : kHostBufferBytes;
  if (options.buffer_bytes > 0) bytes = options.buffer_bytes;
  mover_ = std::make_unique<Mover>(
      device, *backend_, [this](auto call) { link_.Launch(call); }, rank(), world(), bytes);
  try {
    AtFence({"start-up with the transport " + CollectiveTransport::name()}, [this] {
      link_.Launch([this](Backend::Check check) {
        backend_->Connect([this](const std::string& own) { return link_.Exchange(own); }, check);
      });
      mover_->WarmUp();
    });
  } catch (...) {
    KeepMemoryForGood();
    throw;
  }
}

CollectiveTransport::~CollectiveTransport() {
  mover_->stream().Record()->Finish();
  if (link_.failure()) KeepMemoryForGood();
}

// A collective that has failed may still be touching it.
void CollectiveTransport::KeepMemoryForGood() {
  struct Remains {
    std::unique_ptr<Mover> mover;
    std::map<int, std::shared_ptr<Store>> stores;
    std::shared_ptr<Backend> backend;
  };
  static std::mutex mutex;
  static auto* const kept = new std::vector<Remains>;
  const std::lock_guard lock(mutex);
  kept->push_back({std::move(mover_), std::move(stores_), backend_});
}

std::string CollectiveTransport::name() const { return "collective (" + backend_->name() + ")"; }

std::shared_ptr<Region> CollectiveTransport::AllocateShards(const ShardSpec& spec,
                                                            const Purpose& purpose) {
  const uint64_t digest = Mix(Mix(purpose.digest, spec.bytes), DigestOf(spec.extents));
  std::shared_ptr<Region> region;
  AtFence({purpose.text, digest}, [&] {
    region = Allocate(spec.extents.size(), false, [&] { return Store::ForShards(spec, device_); });
  });
  return region;
}

std::shared_ptr<Region> CollectiveTransport::AllocateSums(const SumSpec& spec,
                                                          const Purpose& purpose) {
  const uint64_t digest = Mix(Mix(purpose.digest, spec.bytes), DigestOf(spec.buckets));
  std::shared_ptr<Region> region;
  AtFence({purpose.text, Mix(digest, spec.local)}, [&] {
    const std::vector<std::string> tables = link_.Exchange(Store::EncodeTable(spec.collect));
    region = Allocate(spec.buckets.size(), true,
                      [&] { return Store::ForSums(spec, tables, rank(), device_); });
  });
  return region;
}

std::shared_ptr<Region> CollectiveTransport::Allocate(size_t items, bool sums,
                                                      absl::FunctionRef<Store()> make) {
  std::shared_ptr<Store> store;
  std::string cause;
  try {
    store = std::make_shared<Store>(make());
  } catch (const Error& error) {
    cause = error.cause();
  }
  const std::vector<std::string> causes = link_.Exchange(cause);
  for (int peer = 0; peer < world(); ++peer) {
    if (!causes[peer].empty()) throw SharedError("on rank ", peer, ", ", causes[peer]);
  }
  const int id = regions_++;
  voter_.AddRegion(id, static_cast<int>(items), sums);
  agreement_.AddRegion(id, static_cast<int>(items));
  return std::make_shared<Handle>(id, stores_[id] = std::move(store), dropped_);
}

std::shared_ptr<Event> CollectiveTransport::Fetch(const Region& region, const Extent& extent,
                                                  std::byte* to) {
  auto ticket = std::make_shared<Ticket>(*this, extent.label);
  ticket->table = extent.table;
  ticket->to = to;
  ticket->fetched_bytes = extent.bytes;
  return Enqueue({.region = Handle::Of(region).id(), .index = extent.index}, std::move(ticket));
}

std::shared_ptr<Event> CollectiveTransport::Add(const Region& region, int bucket,
                                                std::span<const Contribution> parts,
                                                const std::string& label) {
  Mover::Wire wire;
  if (!parts.empty()) wire = {parts[0].dtype, parts[0].scale};
  const bool narrow_sum = wire.dtype != DType::kFloat32 && backend_->SumFactor(wire.dtype);
  if (!wire.Suits(parts) || (narrow_sum && Handle::Of(region).store().fp32_only)) wire = {};
  auto ticket = std::make_shared<Ticket>(*this, label);
  ticket->parts.assign(parts.begin(), parts.end());
  return Enqueue({.region = Handle::Of(region).id(),
                  .index = bucket,
                  .add = true,
                  .dtype = wire.dtype,
                  .scale_bits = std::bit_cast<uint32_t>(wire.scale)},
                 std::move(ticket));
}

std::shared_ptr<Event> CollectiveTransport::Enqueue(const Item& item,
                                                    std::shared_ptr<Ticket> ticket) {
  ticket->ready = device_.compute().Record();
  const auto lock = Lock();
  ticket->serial = voter_.Need(item);
  return tickets_[ticket->serial] = std::move(ticket);
}

void CollectiveTransport::Await(const std::shared_ptr<Event>& arrival) {
  auto& ticket = static_cast<Ticket&>(*arrival);
  Run({ticket.Doing()}, [&] {
    Drive(ticket);
    device_.compute().WaitFor(ticket.launched);
  });
}

void CollectiveTransport::Flush() {
  std::string doing;
  if (const auto lock = Lock(); voter_.has_requests()) doing = tickets_.rbegin()->second->Doing();
  if (doing.empty()) return;
  Run({doing}, [this] {
    if (voting_) FinishRound();
    Post(voter_.Running());
  });
}

void CollectiveTransport::BeginPass(const Region& region, Pass pass) {
  const auto lock = Lock();
  voter_.BeginPass(Handle::Of(region).id(), pass);
}

void CollectiveTransport::Use(const Region& region, int extent) {
  const auto lock = Lock();
  voter_.Use(Handle::Of(region).id(), extent);
}

void CollectiveTransport::EndBackward() {
  const auto lock = Lock();
  voter_.EndBackward();
}

void CollectiveTransport::Collect(const Region& region, std::byte* to, const Purpose& purpose) {
  AtFence(purpose, [&] { Handle::Of(region).store().Collect(*mover_, to); });
}

void CollectiveTransport::Replicate(const Region& region, std::span<const Extent> ranges,
                                    const Purpose& purpose) {
  AtFence(purpose, [&] { mover_->GatherInPlace(region.local(), ranges[0].bytes); });
}

void CollectiveTransport::Fence(const Purpose& purpose) {
  AtFence(purpose, [] {});
}

void CollectiveTransport::AtFence(const Purpose& purpose, absl::FunctionRef<void()> work) {
  observer_->Arrive(purpose.text);
  const absl::Cleanup depart = [this] { observer_->Depart(); };
  Run({purpose.text, true}, [&] {
    Meet(State::kFence, purpose, "", world());
    FollowCompute();
    work();
    FinishTransfers();
  });
}

void CollectiveTransport::Gate(const ForeignCall& call) {
  if (call.members == 0 || (call.optional && link_.failure())) return;
  Run({call.purpose.text, true}, [&] {
    Meet(call.optional ? State::kOptionalGate : State::kGate, call.purpose, call.group,
         call.members);
    // Two communicators need one order on the GPU too.
    device_.compute().WaitFor(mover_->stream().Record());
    behind_foreign_call_ = true;
  });
}

void CollectiveTransport::Leave() {
  const Purpose end{"the end of the job"};
  try {
    if (link_.failure()) return;
    Run({end.text, true}, [&] {
      Meet(State::kExit, end, "", world());
      FinishTransfers();
      // What this rank has sent may still be in its library's hands.
      Meet(State::kExit, end, "", world());
    });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): those that needed more say so
  }
  link_.Dismiss();
}

// The holder may need the lock that Scheduler::Block gives up.
std::unique_lock<std::mutex> CollectiveTransport::Lock() {
  if (runner_ == std::this_thread::get_id()) {
    throw Error("a signal handler or a finaliser needs other ranks while this one waits for them");
  }
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) scheduler_.Block([&] { lock.lock(); });
  return lock;
}

void CollectiveTransport::Run(Link::Activity activity, absl::FunctionRef<void()> work) {
  scheduler_.Block([&] {
    const auto lock = Lock();
    runner_ = std::this_thread::get_id();
    const absl::Cleanup done = [this] { runner_ = std::thread::id(); };
    link_.During(std::move(activity), work);
  });
}

void CollectiveTransport::Drive(Ticket& ticket) {
  while (!ticket.launched) {
    if (!voting_) Post(voter_.Waiting(ticket.serial));
    FinishRound();
  }
}

void CollectiveTransport::Meet(State state, const Purpose& purpose, const std::string& group,
                               int members) {
  if (voting_) FinishRound();
  const Meeting meeting{.digest = Mix(Mix(DigestOf(group), DigestOf(purpose.text)), purpose.digest),
                        .route = state == State::kFence ? observer_->Route() : 0,
                        .members = members};
  {
    const std::lock_guard lock(dropped_->mutex);
    for (const int region : std::exchange(dropped_->regions, {})) voter_.DropRegion(region);
  }
  while (true) {
    Post(voter_.Parked(state, meeting));
    const Decision decision = FinishRound();
    if (decision.outlook != Decision::Outlook::kOpen) EndAtImpasse(decision, state, purpose);
    if (decision.all_met) voter_.Restart();
    if (decision.released[rank()]) return;
  }
}

void CollectiveTransport::Post(const Vote& vote) {
  link_.Post(vote.Encode());
  voting_ = true;
}

Decision CollectiveTransport::FinishRound() {
  std::vector<Vote> votes;
  votes.reserve(world());
  for (const std::string& message : link_.Receive()) votes.push_back(Vote::Decode(message));
  voting_ = false;
  Decision decision = agreement_.Decide(votes);
  for (const Decision::Run& run : decision.runs) Launch(run);
  if (!decision.freed.empty()) FinishTransfers();
  for (const int region : decision.freed) stores_.erase(region);
  return decision;
}

void CollectiveTransport::Launch(const Decision::Run& run) {
  if (behind_foreign_call_) FollowCompute();
  const int64_t serial = run.serials[rank()];
  const std::shared_ptr<Ticket> ticket =
      serial != Decision::kServes ? std::move(tickets_.extract(serial).mapped())
                                  : std::make_shared<Ticket>(*this, "freestep: serve other ranks");
  if (ticket->ready) mover_->stream().WaitFor(std::move(ticket->ready));
  const Store& store = *stores_.at(run.item.region);
  const Packing& packing = store.packings.at(run.item.index);
  device_.Trace(ticket->label, ticket->fetched_bytes, [&] {
    if (run.item.add) {
      const Mover::Wire wire{run.item.dtype, std::bit_cast<float>(run.item.scale_bits)};
      return mover_->Reduce(ticket->parts, wire, packing, store.memory.get());
    }
    const bool everyone = !std::ranges::contains(run.serials, Decision::kServes);
    mover_->Gather(store.memory.get(), packing, ticket->table, ticket->to, everyone);
  });
  if (serial != Decision::kServes) ticket->launched = mover_->stream().Record();
}

void CollectiveTransport::EndAtImpasse(const Decision& decision, State state,
                                       const Purpose& purpose) {
  if (decision.outlook == Decision::Outlook::kLeft) {
    link_.FailTogether(ExitedWhileAwaited(decision.leaver, rank(), purpose.text) + "\n" +
                       (state == State::kExit ? "" : observer_->ExplainLoss()));
  }
  const Impasse impasse =
      decision.outlook == Decision::Outlook::kDiverged ? Impasse::kDivergence : Impasse::kDeadlock;
  std::string own;
  Put<uint64_t>(std::array<uint64_t, 2>{purpose.digest, state == State::kFence}, own);
  Put<char>(purpose.text, own);
  std::vector<Purpose> purposes;
  std::vector<std::string> testimonies;
  bool all_at_fences = true;
  for (const std::string& message :
       link_.Exchange(own + observer_->Testify(impasse, purpose.text))) {
    std::string_view rest = message;
    const std::vector<uint64_t> facts = Take<uint64_t>(rest);
    const std::vector<char> text = Take<char>(rest);
    purposes.push_back({{text.begin(), text.end()}, facts.at(0)});
    all_at_fences &= facts.at(1) != 0;
    testimonies.emplace_back(rest);
  }
  link_.Dismiss();
  // A script may catch the error for fences that differ, as under the peer transport.
  if (impasse == Impasse::kDivergence || !all_at_fences) observer_->Conclude(impasse, testimonies);
  std::string cause = "deadlock: all ranks wait at " + purpose.text + ", in different groups";
  try {
    ComparePurposes(purposes);
  } catch (const Error& error) {
    cause = error.cause();
  }
  link_.FailTogether(cause);
}

void CollectiveTransport::FollowCompute() {
  mover_->stream().WaitFor(device_.compute().Record());
  behind_foreign_call_ = false;
}

void CollectiveTransport::FinishTransfers() { link_.Wait(*mover_->stream().Record()); }

}  // namespace freestep::collective
