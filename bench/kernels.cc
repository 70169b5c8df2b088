// The bandwidth of the gather and add kernels beside cudaMemcpyAsync, on GPU 0.
//
//   kernel_bench [MiB of each transfer]
//
// Bandwidth counts the bytes read and written in GPU memory, or the bytes that cross to the host in
// the busier direction.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <iostream>
#include <print>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "engine/device/cuda/cuda_device.h"
#include "engine/device/cuda/standalone.h"
#include "engine/device/shared_memory.h"

namespace freestep {
namespace {

// A layer's seven matrices on eight ranks.
constexpr int64_t kSegments = 56;

// The median of five timings, each long enough to hide the launch and the wait.
double Seconds(Stream& stream, int launches, const std::function<void()>& launch) {
  std::vector<double> timings;
  for (int timing = 0; timing < 5; ++timing) {
    stream.Synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int turn = 0; turn < launches; ++turn) launch();
    stream.Synchronize();
    timings.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(timings);
  return timings[2] / launches;
}

// `far` stands for the other ranks' memory.
void Measure(const char* title, Stream& stream, std::byte* far, std::byte* near, int64_t bytes,
             bool on_host) {
  const int launches = on_host ? 2 : 10;
  const int64_t segment = bytes / kSegments / 512 * 512;
  const int64_t total = segment * kSegments;
  double of_copy = 0;
  const auto row = [&](const char* name, int64_t in_gpu_memory, const auto& launch) {
    const double rate =
        static_cast<double>(on_host ? total : in_gpu_memory) / Seconds(stream, launches, launch);
    if (of_copy == 0) of_copy = rate;
    std::println("{:22}{:22}{:10.1f}{:9.0f}%", title, name, rate / 1e9, 100 * rate / of_copy);
  };
  row("cudaMemcpyAsync", 2 * total, [&] { stream.Copy({{far, near, total}}); });
  for (const int64_t shift : {0, 2}) {
    std::vector<CopyOp> ops;
    for (int64_t at = 0; at < total; at += segment) {
      ops.push_back({far + at + shift, near + at, segment});
    }
    row(shift == 0 ? "gather" : "gather, misaligned", 2 * total, [&] { stream.Copy(ops); });
  }
  const auto add = [&](const char* name, DType dtype, int64_t shift) {
    std::vector<AddOp> ops;
    for (int64_t at = 0; at < total / 4; at += segment / 4) {
      ops.push_back({near + (at + shift) * SizeOf(dtype), dtype, 0.125,
                     reinterpret_cast<float*>(far) + at, segment / 4});
    }
    row(name, 2 * total + total / 4 * SizeOf(dtype), [&] { stream.Add(ops); });
  };
  add("add fp32", DType::kFloat32, 0);
  add("add bf16", DType::kBFloat16, 0);
  add("add fp16", DType::kFloat16, 0);
  add("add bf16, misaligned", DType::kBFloat16, 1);
}

void Run(int64_t bytes) {
  cuda::CudaDevice gpu(std::make_shared<cuda::Standalone>(0));
  const int64_t room = bytes + 64;
  const std::shared_ptr<SharedMemory> file = SharedMemory::Create(room);
  // Zeroes can be faster than data. Without the top bit of each exponent, all of it is finite.
  std::minstd_rand random;
  std::generate_n(reinterpret_cast<uint32_t*>(file->data()), room / 4,
                  [&] { return random() & 0x3fff3fff; });
  const Buffer host = gpu.Pin({file, file->data()}, room);
  const Buffer far = gpu.AllocateApart(room);
  const Buffer near = gpu.AllocateApart(room);
  gpu.compute().Copy({{host.get(), far.get(), room}});
  gpu.compute().Synchronize();

  std::println("{:22}{:22}{:>10}{:>10}", "memory, blocks", "transfer", "GB/s", "of copy");
  Measure("GPU, all", gpu.compute(), far.get(), near.get(), bytes, false);
  Measure("GPU, as to peers", *gpu.NewStream(Placement::kDevice), far.get(), near.get(), bytes,
          false);
  Measure("host, as to the host", *gpu.NewStream(Placement::kHost), host.get(), near.get(), bytes,
          true);
}

}  // namespace
}  // namespace freestep

int main(int argc, char** argv) {
  int mebibytes = 1024;
  if (argc > 2 || (argc == 2 && (!absl::SimpleAtoi(argv[1], &mebibytes) || mebibytes < 1))) {
    std::cerr << "usage: kernel_bench [MiB of each transfer]\n";
    return 2;
  }
  try {
    freestep::Run(int64_t{mebibytes} << 20);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
