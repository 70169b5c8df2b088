#include "bench/collectives/measure.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <map>
#include <numeric>

#include "engine/device/host_memory.h"
#include "engine/error.h"

namespace freestep::bench {
namespace {

using Clock = std::chrono::steady_clock;

// Values repeat with this prime period, which no size or rank count shares.
constexpr int64_t kPeriod = 251;

// Of a small whole number, which every type holds exactly.
uint32_t BitsOf(int number, DType dtype) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(number));
  if (dtype == DType::kFloat32 || number == 0) return bits;
  return dtype == DType::kBFloat16 ? bits >> 16 : (bits >> 13) - ((127 - 15) << 10);
}

// An endless sequence of elements.
class Pattern {
 public:
  template <class Value>
  Pattern(DType dtype, Value value) : size_(SizeOf(dtype)), period_(2 * kPeriod * size_) {
    for (int at = 0; at < 2 * kPeriod; ++at) {
      const uint32_t bits = BitsOf(value(at % static_cast<int>(kPeriod)), dtype);
      std::memcpy(&period_[at * size_], &bits, size_);
    }
  }

  void Append(int64_t first, int64_t count, std::vector<std::byte>& to) const {
    const std::byte* start = &period_[first % kPeriod * size_];
    for (; count > 0; count -= kPeriod) {
      to.insert(to.end(), start, start + std::min(count, kPeriod) * size_);
    }
  }

 private:
  int64_t size_;
  std::vector<std::byte> period_;
};

int Weight(int rank, int at) { return 1 + (at + 7 * rank) % static_cast<int>(kPeriod); }

// Few ranks have a term at any one place, so that 16-bit sums are exact too.
int Gradient(int rank, int world, int at) {
  return (at + rank) % std::max(world, 4) < 3 ? 1 + (at + rank) % 61 : 0;
}

class Trial {
 public:
  Trial(const Options& options, Job& job, const Workload& workload, Contender& contender)
      : options_(options),
        job_(job),
        workload_(workload),
        contender_(contender),
        stream_(contender.device().compute()),
        memory_(contender.Prepare(workload)) {
    const int64_t count = CountOf(std::ranges::max(workload.shapes, {}, CountOf)) * job.world();
    const int64_t bytes = count * SizeOf(workload.dtype);
    whole_ = spare_ = contender.device().Allocate(bytes);
    const auto skipped = [&](const Transfer& transfer) { return !transfer.needed[job.rank()]; };
    if (std::ranges::any_of(workload.transfers, skipped)) {
      spare_ = contender.device().Allocate(bytes);
      stream_.Zero({{spare_.get(), bytes}});
    }
    std::vector<std::byte> values;
    if (!gathers()) {
      Pattern(workload.dtype, [&](int at) {
        return Gradient(job.rank(), job.world(), at);
      }).Append(0, count, values);
      Write(values, whole_.get());
    }
    for (size_t shape = 0; gathers() && shape < memory_.own.size(); ++shape) {
      values.clear();
      WeightsOf(job.rank()).Append(0, CountOf(memory_.shapes[shape]), values);
      Write(values, memory_.own[shape]);
    }
    contender.Meet();
  }

  void Time() {
    Run(workload_.warmup_transfers);
    contender_.Meet();
    job_.Exchange("");
    const Clock::time_point start = Clock::now();
    Run(workload_.timed_transfers);
    const std::chrono::duration<double> own = Clock::now() - start;
    contender_.Meet();
    seconds_.push_back(std::ranges::max(job_.Exchange(own.count())) / options_.iterations);
  }

  Row Conclude() {
    std::ranges::sort(seconds_);
    const int world = job_.world();
    Row row{.operation = workload_.operation,
            .transport = contender_.name(),
            .bytes = workload_.count * world * SizeOf(workload_.dtype),
            .count = workload_.count,
            .seconds = seconds_[seconds_.size() / 2],
            .wrong = {}};
    row.algbw = static_cast<double>(row.bytes) / row.seconds / 1e9;
    row.busbw = row.algbw * (world - 1) / world;
    if (options_.check && contender_.communicates()) {
      const std::vector<double> wrong = job_.Exchange(static_cast<double>(CountWrong()));
      row.wrong = static_cast<int64_t>(std::reduce(wrong.begin(), wrong.end()));
    }
    contender_.Release();
    return row;
  }

 private:
  bool gathers() const { return workload_.operation == Operation::kAllGather; }

  Pattern WeightsOf(int rank) const {
    return {workload_.dtype, [rank](int at) { return Weight(rank, at); }};
  }

  void Write(const std::vector<std::byte>& values, std::byte* to) {
    stream_.Copy({{values.data(), to, std::ssize(values)}});
    stream_.Synchronize();
  }

  void Start(size_t at) {
    contender_.Start(at, (workload_.transfers[at].needed[job_.rank()] ? whole_ : spare_).get());
  }

  // As in nccl-tests, a GPU gets all its work before the host waits.
  void Run(int64_t transfers) {
    const bool blocking = contender_.device().accelerator() == nullptr;
    const std::chrono::microseconds skew(options_.skew_microseconds);
    for (int64_t done = 0; done < transfers; ++done) {
      const size_t at = done % workload_.transfers.size();
      if (skew.count() > 0 && workload_.transfers[at].late_rank == job_.rank()) {
        // Like a model, it keeps its core. A sleep would also overshoot.
        for (const auto end = Clock::now() + skew; Clock::now() < end;) {
        }
      }
      Start(at);
      if (blocking || skew.count() > 0) contender_.Finish();
    }
    contender_.Finish();
  }

  // Makes one more transfer of each shape, into memory that has been cleared.
  int64_t CountWrong() {
    std::map<int, size_t> chosen;  // by shape; one that some rank needs, if there is any
    for (size_t at = 0; at < workload_.transfers.size(); ++at) {
      const Transfer& transfer = workload_.transfers[at];
      if (std::ranges::contains(transfer.needed, true)) chosen.try_emplace(transfer.shape, at);
    }
    int64_t wrong = 0;
    for (const auto& [shape, at] : chosen) {
      const std::vector<std::byte> expected = Expected(workload_.transfers[at]);
      std::byte* result = gathers() ? whole_.get() : memory_.own[shape];
      stream_.Zero({{result, std::ssize(expected)}});
      contender_.Meet();
      Start(at);
      contender_.Finish();
      contender_.Meet();
      std::vector<std::byte> actual(expected.size());
      stream_.Copy({{result, actual.data(), std::ssize(actual)}});
      stream_.Synchronize();
      const int64_t size = SizeOf(memory_.own_dtype);
      for (size_t byte = 0; byte < actual.size() && (byte > 0 || actual != expected);
           byte += size) {
        wrong += std::memcmp(&actual[byte], &expected[byte], size) != 0 ? 1 : 0;
      }
    }
    return wrong;
  }

  // The whole that this rank gathers, or its own part of the sum.
  std::vector<std::byte> Expected(const Transfer& transfer) const {
    std::vector<std::byte> values;
    if (gathers() && !transfer.needed[job_.rank()]) return values;
    const Pattern sums(memory_.own_dtype, [&](int at) {
      int sum = 0;
      for (int rank = 0; rank < job_.world(); ++rank) {
        if (transfer.needed[rank]) sum += Gradient(rank, job_.world(), at);
      }
      return sum;
    });
    for (int64_t before = 0; const int64_t count : memory_.shapes[transfer.shape]) {
      for (int owner = 0; gathers() && owner < job_.world(); ++owner) {
        WeightsOf(owner).Append(before, count, values);
      }
      if (!gathers()) sums.Append(before * job_.world() + job_.rank() * count, count, values);
      before += count;
    }
    return values;
  }

  const Options& options_;
  Job& job_;
  const Workload& workload_;
  Contender& contender_;
  Stream& stream_;
  Contender::Memory memory_;
  Buffer whole_;
  Buffer spare_;  // for the transfers that this rank does not need
  std::vector<double> seconds_;
};

// An estimate from above. Running out would bring the OOM killer rather than an error.
void CheckMemory(Job& job, const Workload& workload,
                 const std::vector<std::unique_ptr<Contender>>& contenders) {
  int64_t all = 0;
  for (const Shape& shape : workload.shapes) all += CountOf(shape) * SizeOf(DType::kFloat32);
  const int64_t whole = CountOf(std::ranges::max(workload.shapes, {}, CountOf)) * job.world() *
                        SizeOf(workload.dtype);
  int64_t needed = 2 * whole;
  for (const auto& contender : contenders) {
    if (contender->device().accelerator() != nullptr) continue;
    needed += 2 * whole + all * (contender->communicates() ? 1 : job.world());
  }
  needed *= job.neighbours();
  const int64_t available = AvailableHostBytes();
  // Before any rank has allocated.
  job.Exchange("");
  if (needed > available) {
    throw Error("transfers of ", MiB(whole), " need up to ", MiB(needed),
                " on this host, which has ", MiB(available),
                " available. Choose smaller sizes, or fewer --transports.");
  }
}

}  // namespace

std::vector<Row> Measure(const Options& options, Job& job, const Workload& workload,
                         const std::vector<std::unique_ptr<Contender>>& contenders) {
  for (const auto& contender : contenders) contender->device().Trim(0);
  CheckMemory(job, workload, contenders);
  std::vector<Trial> trials;
  for (const auto& contender : contenders) {
    if (contender->Supports(workload)) trials.emplace_back(options, job, workload, *contender);
  }
  for (int round = 0; round < options.rounds; ++round) std::ranges::for_each(trials, &Trial::Time);
  std::vector<Row> rows;
  rows.reserve(trials.size());
  for (Trial& trial : trials) rows.push_back(trial.Conclude());
  return rows;
}

}  // namespace freestep::bench
