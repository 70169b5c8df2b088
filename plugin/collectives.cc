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
#include "absl/strings/str_join.h"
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
  bool is_default = false;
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

// One call of an operator.
struct Call {
  std::string name;
  Group group;
  c10::Device device = c10::kCPU;
  std::string what;
  std::string site;
  int64_t bytes = -1;
  int root = -1;
  std::optional<int> other;  // the rank in the group at the far end of a send or recv
  int64_t tag = 0;
  bool waits_on_stream = false;

  bool between_two() const { return other || name == "recv_any_source_"; }
};

Call Describe(const c10::OperatorHandle& op, const c10::Stack& stack, bool with_site) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  const auto argument = [&](const char* name) {
    const auto index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  };
  Call call;
  call.name = schema.name().substr(std::string_view("c10d::").size());
  const c10::IValue process_group = argument("process_group");
  if (process_group.isNone()) return call;
  std::optional<at::Tensor> tensor = FirstTensor(arguments[0]);
  if (!tensor) tensor = FirstTensor(arguments[1]);
  if (tensor) call.device = tensor->device();

  const Operation operation = OperationOf(call.name);
  call.what = absl::StrCat("torch.distributed.", operation.function);
  if (const auto sized = FirstTensor(argument(operation.sized_by));
      sized && sized->layout() == at::kStrided) {
    call.bytes = static_cast<int64_t>(sized->nbytes());
  }
  if (const c10::IValue root = argument("root_rank"); root.isInt()) {
    call.root = static_cast<int>(root.toInt());
  }
  if (const c10::IValue other = argument(call.name == "send" ? "dst" : "src"); other.isInt()) {
    call.other = other.toInt();
    call.tag = argument("tag").toInt();
  }
  const c10::IValue async_op = argument("async_op");
  call.waits_on_stream = async_op.isBool() && !async_op.toBool();

  const py::gil_scoped_acquire gil;
  if (!tables.describe_group || call.device.is_meta()) return call;
  const py::object described =
      tables.describe_group(process_group.toCustomClass<c10d::ProcessGroup>(),
                            c10::DeviceTypeName(call.device.type(), true));
  if (Group& group = call.group; !described.is_none()) {
    std::tie(group.name, group.members, group.own, group.asynchronous, group.is_default) =
        described.cast<std::tuple<std::string, std::vector<int>, int, bool, bool>>();
  }
  if (with_site) call.site = CallSite();
  return call;
}

Recorder::Ticket Record(const Call& call, watchdog::Watchdog& dog) {
  if (call.name == "recv_any_source_") {
    dog.recorder().MarkIncomplete();
    return {};
  }
  const Group& group = call.group;
  Recorder::ChannelSpec channel{group.name, group.members, group.asynchronous};
  if (call.other) {
    int from = group.members.at(group.own);
    int to = group.members.at(*call.other);
    if (call.name != "send") std::swap(from, to);
    // NCCL pairs them whatever their tags.
    const int64_t tag = group.asynchronous ? 0 : call.tag;
    channel = {absl::StrCat(group.name, " from ", from, " tag ", tag), {from, to}, false, true};
  }
  std::ranges::sort(channel.members);
  channel.members.erase(std::ranges::unique(channel.members).begin(), channel.members.end());
  return dog.Launch(dog.recorder().OpenChannel(channel), {.what = call.what,
                                                          .site = call.site,
                                                          .bytes = call.bytes,
                                                          .root = call.root,
                                                          .background = !OnTrainingThread()});
}

void Meet(const Call& call, Transport& transport) {
  ForeignCall foreign;
  std::string& text = foreign.purpose.text = call.what;
  if (call.bytes >= 0) absl::StrAppend(&text, " of ", call.bytes, " bytes");
  if (call.root >= 0) absl::StrAppend(&text, " with root ", call.root);
  foreign.group = absl::StrCat(call.group.name, " of ", absl::StrJoin(call.group.members, ","));
  foreign.members = static_cast<int>(call.group.members.size());
  transport.Gate(foreign);
}

}  // namespace

void RunCollective(const c10::OperatorHandle& op, c10::Stack& stack, Transport* meeting,
                   absl::FunctionRef<void()> launch) {
  const auto dog = CurrentWatchdog();
  if ((!dog && meeting == nullptr) || Py_IsInitialized() == 0) return launch();
  const Call call = Describe(op, stack, dog != nullptr);
  if (call.group.members.empty()) return launch();
  // A thread with a group of its own keeps no order with the training thread's calls.
  if (!call.group.is_default && !OnTrainingThread()) meeting = nullptr;
  TORCH_CHECK(meeting == nullptr || !call.between_two(), "freestep: ", call.what,
              " is not supported under the collective transport, since a rank that waits in it "
              "cannot serve the others. Use broadcast, gather or scatter.");

  const Recorder::Ticket ticket = dog ? Record(call, *dog) : Recorder::Ticket();
  if (meeting != nullptr) {
    const bool recorded = dog && OnTrainingThread();
    if (recorded) dog->recorder().Block(ticket);
    const absl::Cleanup resume = [&] {
      if (recorded) dog->recorder().Resume();
    };
    Meet(call, *meeting);
  }
  const bool on_gpu = call.group.asynchronous && !call.other;
  const auto gpu = on_gpu ? std::optional(call.device) : std::nullopt;
  if (dog && call.waits_on_stream) AwaitOnDevice(dog->recorder(), ticket, gpu);

  launch();
  if (op.schema().returns().empty()) return;
  // Null where NCCL has run a synchronous call on the current stream.
  const auto work = stack.back().toCustomClass<c10d::Work>();
  // The transport's later collectives follow the current stream, which this orders behind the call.
  if (work && meeting != nullptr && on_gpu) work->wait();
  if (work && dog) Remember(work, ticket, gpu);
}

void DefineCollectives(py::module_& module) {
  module.def("describe_groups_with",
             [](py::object describe) { tables.describe_group = std::move(describe); });
  module.def("wait", &Wait);
}

}  // namespace freestep
