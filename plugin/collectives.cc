#include "plugin/collectives.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <map>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "plugin/watch.h"

namespace py = pybind11;

namespace freestep {
namespace {

using watchdog::Recorder;

// The function of torch.distributed behind an operator, and the argument that has one size on all
// ranks.
struct Operation {
  const char* function;
  const char* sized_by = "";
};

Operation OperationOf(const std::string& name) {
  static const auto& known = *new std::map<std::string, Operation>{
      {"_allgather_base_", {"all_gather_into_tensor", "input_tensor"}},
      {"_reduce_scatter_base_", {"reduce_scatter_tensor", "input_tensor"}},
      {"allgather_", {"all_gather"}},
      {"allreduce_", {"all_reduce", "tensors"}},
      {"alltoall_", {"all_to_all"}},
      {"alltoall_base_", {"all_to_all_single"}},
      {"broadcast_", {"broadcast", "tensors"}},
      {"gather_", {"gather"}},
      {"recv_", {"recv"}},
      {"reduce_", {"reduce", "tensors"}},
      {"reduce_scatter_", {"reduce_scatter"}},
      {"scatter_", {"scatter"}}};
  const auto entry = known.find(name);
  return entry != known.end() ? entry->second : Operation{name.c_str()};
}

std::optional<at::Tensor> FirstTensor(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor();
  if (value.isList() && !value.toListRef().empty()) return FirstTensor(value.toListRef()[0]);
  return std::nullopt;
}

struct Group {
  std::string name;
  std::vector<int> members;  // by rank in the group
  int own = 0;
  bool asynchronous = false;  // its collectives run on the GPU, and the host does not wait for them
};

struct Launched {
  c10::weak_intrusive_ptr<c10d::Work> work;
  Recorder::Ticket ticket;
  std::optional<c10::Device> gpu;
};

// Never destroyed. The GIL is its lock.
struct Tables {
  py::object describe_group;
  std::map<const c10d::Work*, Launched> works;
};
Tables& tables = *new Tables;

// Only the default stream is known to hold the rest of the training up.
void AwaitOnDevice(Recorder& recorder, const Recorder::Ticket& ticket,
                   std::optional<c10::Device> gpu) {
  if (!gpu || !OnTrainingThread()) return;
  const c10::impl::VirtualGuardImpl streams(gpu->type());
  if (streams.getStream(*gpu) == streams.getDefaultStream(*gpu)) recorder.AwaitOnDevice(ticket);
}

void Remember(const c10::intrusive_ptr<c10d::Work>& work, const Recorder::Ticket& ticket,
              std::optional<c10::Device> gpu) {
  const py::gil_scoped_acquire gil;
  if (std::has_single_bit(tables.works.size()) && tables.works.size() >= 16) {
    std::erase_if(tables.works, [](const auto& entry) { return entry.second.work.expired(); });
  }
  tables.works.insert_or_assign(work.get(), Launched{c10::weak_intrusive_ptr(work), ticket, gpu});
}

// Takes the place of Work.wait without a timeout.
py::object Wait(const py::object& wait, const py::object& work) {
  const auto dog = CurrentWatchdog();
  const auto entry = tables.works.find(work.cast<c10d::Work*>());
  if (!dog || entry == tables.works.end() || !OnTrainingThread()) return wait(work);
  const Launched launched = tables.works.extract(entry).mapped();
  AwaitOnDevice(dog->recorder(), launched.ticket, launched.gpu);
  dog->recorder().Block(launched.ticket);
  const absl::Cleanup resume = [&] { dog->recorder().Resume(); };
  try {
    return wait(work);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    std::string report;
    {
      const py::gil_scoped_release released;
      report = dog->ExplainLoss(3);
    }
    // The library's error says only that a connection closed. Scripts may rely on its type.
    std::fputs(report.c_str(), stderr);
    throw;
  }
}

}  // namespace

void RecordCollective(const c10::OperatorHandle& op, c10::Stack& stack,
                      absl::FunctionRef<void()> launch) {
  const auto dog = CurrentWatchdog();
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  const auto argument = [&](const char* name) {
    const auto index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  };
  const c10::IValue process_group = argument("process_group");
  if (!dog || process_group.isNone() || Py_IsInitialized() == 0) return launch();
  Recorder& recorder = dog->recorder();

  std::optional<at::Tensor> tensor = FirstTensor(arguments[0]);
  if (!tensor) tensor = FirstTensor(arguments[1]);
  const c10::Device device = tensor ? tensor->device() : c10::kCPU;
  Group group;
  std::string site;
  {
    const py::gil_scoped_acquire gil;
    const py::object described =
        tables.describe_group(process_group.toCustomClass<c10d::ProcessGroup>(),
                              c10::DeviceTypeName(device.type(), true));
    if (!described.is_none()) {
      std::tie(group.name, group.members, group.own, group.asynchronous) =
          described.cast<std::tuple<std::string, std::vector<int>, int, bool>>();
    }
    site = CallSite();
  }
  const std::string name = schema.name().substr(std::string_view("c10d::").size());
  if (name == "recv_any_source_") recorder.MarkIncomplete();
  if (group.members.empty() || name == "recv_any_source_" || device.is_meta()) return launch();

  Recorder::ChannelSpec channel{group.name, group.members, group.asynchronous};
  if (const c10::IValue other = name == "send" ? argument("dst") : argument("src"); other.isInt()) {
    int from = group.members.at(group.own);
    int to = group.members.at(other.toInt());
    if (name != "send") std::swap(from, to);
    // NCCL pairs them whatever their tags.
    const int64_t tag = group.asynchronous ? 0 : argument("tag").toInt();
    channel = {absl::StrCat(group.name, " from ", from, " tag ", tag), {from, to}, false, true};
  }
  std::ranges::sort(channel.members);
  channel.members.erase(std::ranges::unique(channel.members).begin(), channel.members.end());

  const Operation operation = OperationOf(name);
  const std::string what = absl::StrCat("torch.distributed.", operation.function);
  const std::optional<at::Tensor> sized = FirstTensor(argument(operation.sized_by));
  const c10::IValue root = argument("root_rank");
  const c10::IValue async_op = argument("async_op");
  const Recorder::Ticket ticket = dog->Launch(
      recorder.OpenChannel(channel),
      {.what = what,
       .site = site,
       .bytes =
           sized && sized->layout() == at::kStrided ? static_cast<int64_t>(sized->nbytes()) : -1,
       .root = root.isInt() ? static_cast<int>(root.toInt()) : -1,
       .background = !OnTrainingThread()});
  const auto gpu = channel.on_device ? std::optional(device) : std::nullopt;
  if (async_op.isBool() && !async_op.toBool()) AwaitOnDevice(recorder, ticket, gpu);

  launch();
  if (schema.returns().empty()) return;
  // Null where NCCL has run a synchronous call on the current stream.
  if (const auto work = stack.back().toCustomClass<c10d::Work>()) Remember(work, ticket, gpu);
}

void DefineCollectives(py::module_& module) {
  module.def("describe_groups_with",
             [](py::object describe) { tables.describe_group = std::move(describe); });
  module.def("wait", &Wait);
}

}  // namespace freestep
