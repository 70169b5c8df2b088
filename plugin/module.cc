// freestep._native. Keep python_shim/freestep/_native.pyi in step.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/device/host_memory.h"
#include "engine/gradients/sum_plan.h"
#include "engine/layout/units.h"
#include "plugin/devices.h"
#include "plugin/flat_weights.h"
#include "plugin/gate.h"
#include "plugin/gradient_sink.h"
#include "plugin/huge_pages.h"
#include "plugin/runtime.h"
#include "plugin/saved_tensors.h"
#include "plugin/sharded_model.h"
#include "plugin/tensor_memory.h"
#include "plugin/watch.h"

namespace py = pybind11;

namespace freestep {
namespace {

template <class Class>
using Shared = py::class_<Class, std::shared_ptr<Class>>;
using NoGil = py::call_guard<py::gil_scoped_release>;
using Params = std::vector<ParamId>;

void DefineLayout(py::module_& module) {
  py::class_<ParamInfo>(module, "ParamInfo")
      .def(py::init<std::string, int64_t, int64_t, std::string, bool, bool>());
  py::enum_<ModuleKind>(module, "ModuleKind")
      .value("PLAIN", ModuleKind::kPlain)
      .value("LEAF", ModuleKind::kLeaf)
      .value("SEQUENCE", ModuleKind::kSequence)
      .value("LIST", ModuleKind::kList);
  py::class_<ModuleInfo>(module, "ModuleInfo").def(py::init<ModuleKind, ModuleId, Params>());
  Shared<Layout>(module, "Layout")
      .def(py::init(
          [](std::vector<ParamInfo> params, std::vector<ModuleInfo> modules, int64_t budget) {
            return BuildLayout({std::move(params), std::move(modules)}, budget);
          }))
      .def_property_readonly("site_modules", [](const Layout& layout) {
        std::vector<ModuleId> modules;
        modules.reserve(layout.sites.size());
        for (const Site& site : layout.sites) modules.push_back(site.module);
        return modules;
      });
}

void DefineRuntime(py::module_& module) {
  using Exchange = std::function<std::vector<std::string>(py::bytes)>;
  py::enum_<Placement>(module, "Placement")
      .value("DEVICE", Placement::kDevice)
      .value("HOST", Placement::kHost);
  py::class_<Runtime::Options>(module, "Job")
      .def(py::init(
          [](int rank, int world, c10::Device device, double timeout_seconds, int threads) {
            return Runtime::Options{rank, world, device, Seconds(timeout_seconds), threads};
          }));
  py::class_<collective::SocketTree::Link>(module, "Link").def(py::init<int, std::string, int>());
  Shared<Runtime>(module, "Runtime")
      .def_property_readonly("transport",
                             [](Runtime& runtime) { return runtime.transport().name(); })
      .def("meter",
           [](Runtime& runtime) {
             const Meter& meter = runtime.transport().meter();
             return std::tuple(meter.weight_bytes.load(), meter.gradient_bytes.load(),
                               Seconds(std::chrono::nanoseconds(meter.waited_ns)).count());
           })
      .def("end_script", &Runtime::EndScript, NoGil());
  module.def("join_peers", [](const Runtime::Options& job, std::optional<Placement> placement,
                              const Exchange& exchange) {
    const py::gil_scoped_release released;
    return Runtime::JoinPeers(job, placement, [&](const std::string& own) {
      const py::gil_scoped_acquire gil;
      return exchange(py::bytes(own));
    });
  });
  module.def(
      "join_collective",
      [](const Runtime::Options& job, const std::vector<collective::SocketTree::Link>& links,
         const std::optional<c10::intrusive_ptr<c10d::Backend>>& gloo) {
        return Runtime::JoinCollective(job, links, gloo.value_or(nullptr));
      },
      NoGil());
  module.def("parent_of", &collective::SocketTree::Parent);
  module.def("host_identity", &HostIdentity);
  module.def("supported_devices", [] {
    std::vector<std::string> names;
    for (const c10::DeviceType type : SupportedDevices()) names.push_back(c10::Device(type).str());
    return names;
  });
  module.def("available_host_bytes", [] { return AvailableHostBytes(); });
  module.def("lockable_host_memory", &LockableHostMemory);
  module.def("advise_huge_pages", &AdviseHugePages);
  module.def("free_kept_pages", &FreeKeptPages);
}

struct SinkOptions {
  std::string name;
  int64_t bucket_numel;
  float scale;
  bool fp32_only;
  bool offload;
  bool deterministic;
};

template <class Partitioning, auto MakePlan>
std::shared_ptr<GradientSink> NewSink(std::shared_ptr<Runtime> runtime,
                                      std::shared_ptr<Layout> layout,
                                      const Partitioning& partitioning,
                                      const SinkOptions& options) {
  const Transport& transport = runtime->transport();
  const Summing summing = options.deterministic && !transport.reproducible()
                              ? Summing::kLocally
                              : ChooseSumming(layout->model);
  SumPlan plan =
      MakePlan(layout->model, partitioning, summing, transport.rank(), transport.world());
  plan.fp32_only = options.fp32_only;
  plan.offload = options.offload;
  return std::make_shared<GradientSink>(std::move(runtime), std::move(layout), std::move(plan),
                                        options.bucket_numel, options.scale, options.name);
}

void DefineGradients(py::module_& module) {
  py::class_<FlatGroup>(module, "FlatGroup").def(py::init<Params, std::vector<int64_t>, int64_t>());
  py::class_<SinkOptions>(module, "SinkOptions")
      .def(py::init<std::string, int64_t, float, bool, bool, bool>(), py::kw_only(),
           py::arg("name"), py::arg("bucket_numel"), py::arg("scale"), py::arg("fp32_only"),
           py::arg("offload"), py::arg("deterministic"));
  Shared<GradientSink>(module, "GradientSink")
      .def_static("striped", NewSink<Params, PlanStriped>, NoGil())
      .def_static("flat", NewSink<std::vector<FlatGroup>, PlanFlat>, NoGil())
      .def("take_from", &GradientSink::TakeFrom, NoGil())
      .def("scale_backward", &GradientSink::ScaleBackward, NoGil())
      .def("end_backward", &GradientSink::EndBackward, NoGil())
      .def("settle", &GradientSink::Settle, NoGil())
      .def("clear", &GradientSink::Clear, NoGil())
      .def("discard", &GradientSink::Discard, NoGil());
}

void DefineWeights(py::module_& module) {
  py::class_<FlatWeights>(module, "FlatWeights")
      .def(py::init<std::shared_ptr<Runtime>, std::vector<at::Tensor>, std::string>(), NoGil())
      .def_property_readonly("flat", &FlatWeights::flat)
      .def("publish", &FlatWeights::Publish, NoGil());
  py::class_<ShardedModel::Source>(module, "Source")
      .def(py::init<py::object, py::object, std::vector<int64_t>, at::Tensor>());
  py::class_<Budget>(module, "Budget").def(py::init<int64_t, int64_t>());
  py::class_<CoordinatorStats>(module, "CoordinatorStats")
      .def_readonly("fetched", &CoordinatorStats::fetched)
      .def_readonly("prefetch_hits", &CoordinatorStats::prefetch_hits)
      .def_readonly("misses", &CoordinatorStats::misses)
      .def_readonly("peak_resident", &CoordinatorStats::peak_resident);
  Shared<ShardedModel>(module, "ShardedModel")
      .def(py::init(&ShardedModel::Adopt))
      .def("close", &ShardedModel::Close)
      .def_property_readonly("open", &ShardedModel::open)
      .def("enter", &ShardedModel::Enter)
      .def("exit", &ShardedModel::Exit)
      .def("gather", &ShardedModel::Gather)
      .def("partition", &ShardedModel::Partition)
      .def("partition_all", &ShardedModel::PartitionAll)
      .def("evict_all", &ShardedModel::EvictAll)
      .def("quiesce", &ShardedModel::Quiesce)
      .def("publish", &ShardedModel::Publish)
      .def("abandon_write", &ShardedModel::AbandonWrite)
      .def("bind_persistent", &ShardedModel::BindPersistent)
      .def("check_shards", &ShardedModel::CheckShards)
      .def("stats", &ShardedModel::stats);
  module.def("find", [](const at::Tensor& tensor) -> py::object {
    const auto found = ShardedModel::Find(tensor);
    if (!found) return py::none();
    return py::make_tuple(found->model, found->param);
  });
  module.def("views_weights",
             [](const at::Tensor& tensor) { return FindLease(tensor) != nullptr; });
  module.def("computing", &ShardedModel::Computing);
  module.def("call_with_weights", &ShardedModel::CallWithWeights);
  module.def("pack", &PackSavedTensor);
  module.def("unpack", &UnpackSavedTensor);
}

}  // namespace
}  // namespace freestep

PYBIND11_MODULE(_native, module) {
  freestep::DefineLayout(module);
  freestep::DefineRuntime(module);
  freestep::DefineGradients(module);
  freestep::DefineWeights(module);
  freestep::DefineGate(module);
  freestep::DefineWatchdog(module);
}
