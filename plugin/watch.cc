#include "plugin/watch.h"

#include <pthread.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/function.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "plugin/collectives.h"
#include "plugin/gate.h"

namespace py = pybind11;

namespace freestep {
namespace {

using watchdog::Phase;
using watchdog::Recorder;
using watchdog::Watchdog;

// Never destroyed, since other threads may use it as the process exits.
struct Watching {
  std::mutex mutex;
  std::shared_ptr<Watchdog> dog;
  std::atomic<Recorder*> recorder = nullptr;  // null in a forked child
  std::atomic<std::thread::id> training_thread;
};
Watching& watching = *new Watching;

void OnSignal(int number) {
  if (Recorder* recorder = watching.recorder) recorder->NoteSignal(number);
  raise(number);
}

// Only signals that would end the process anyway, and that still do.
void NoteFatalSignals() {
  for (const int number : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTERM}) {
    struct sigaction action{};
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = OnSignal;
    action.sa_flags = SA_RESETHAND | SA_ONSTACK;
    sigaction(number, &action, nullptr);
  }
}

void InstallHandlers() {
  NoteFatalSignals();
  pthread_atfork(nullptr, nullptr, [] { watching.recorder = nullptr; });
  const auto close = [](int status, void* /*unused*/) {
    if (const auto dog = CurrentWatchdog()) dog->Close(status);
  };
  on_exit(close, nullptr);
}

void FlushPython() {
  const py::gil_scoped_acquire gil;
  for (const char* name : {"stdout", "stderr"}) {
    Py_XDECREF(PyObject_CallMethod(PySys_GetObject(name), "flush", nullptr));
    PyErr_Clear();
  }
}

// For Python, which calls it whether or not a watchdog runs.
template <class... Arguments>
auto OnRecorder(void (Recorder::*method)(Arguments...)) {
  return [method](Arguments... arguments) {
    if (const auto dog = CurrentWatchdog()) (dog->recorder().*method)(arguments...);
  };
}

}  // namespace

std::shared_ptr<Watchdog> CurrentWatchdog() {
  if (watching.recorder == nullptr) return nullptr;
  const std::lock_guard lock(watching.mutex);
  return watching.dog;
}

void StartWatching(std::shared_ptr<Watchdog> dog) {
  static std::once_flag once;
  std::call_once(once, InstallHandlers);
  InterceptCollectives();
  if (const auto earlier = CurrentWatchdog()) earlier->Close(0);
  if (dog) dog->Start();
  const std::lock_guard lock(watching.mutex);
  MarkTrainingThread();
  watching.recorder = dog ? &dog->recorder() : nullptr;
  watching.dog = std::move(dog);
}

void MarkTrainingThread() { watching.training_thread = std::this_thread::get_id(); }

bool OnTrainingThread() {
  return watching.training_thread == std::this_thread::get_id() ||
         torch::autograd::get_current_graph_task_id() != -1;
}

std::string CallSite() {
  if (Py_IsInitialized() == 0) return "";
  const py::gil_scoped_acquire gil;
  const auto inside = [](std::string_view file, std::initializer_list<std::string_view> parts) {
    return std::ranges::any_of(parts, [&](auto part) { return file.contains(part); });
  };
  std::string library_function;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* code = PyFrame_GetCode(raw);
    Py_DECREF(code);  // the frame has it
    const char* path = PyUnicode_AsUTF8(code->co_filename);
    const char* function = PyUnicode_AsUTF8(code->co_name);
    if (path == nullptr || function == nullptr) break;
    const std::string_view file = path;
    if (inside(file, {"/deepspeed/runtime/", "/freestep/adapters/"})) {
      if (std::string_view(function) != "wrapped_fn") library_function = function;
    } else if (!inside(file, {"/torch/", "/deepspeed/comm/", "/deepspeed/utils/",
                              "/deepspeed/__init__.py", "/contextlib.py", "/freestep/watch.py",
                              "/freestep/runtime.py", "/freestep/groups.py"})) {
      return absl::StrCat(std::string(file.substr(file.rfind('/') + 1)), ":",
                          PyFrame_GetLineNumber(raw), library_function.empty() ? "" : " through ",
                          library_function);
    }
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  PyErr_Clear();
  return "";
}

void NoteBackwardIn(const std::string& unit) {
  if (const auto dog = CurrentWatchdog()) dog->recorder().EnterUnit(unit, false);
}

void DefineWatchdog(py::module_& module) {
  py::enum_<Phase>(module, "Phase")
      .value("BETWEEN", Phase::kBetween)
      .value("FORWARD", Phase::kForward)
      .value("BACKWARD", Phase::kBackward)
      .value("STEP", Phase::kStep);
  py::class_<Watchdog, std::shared_ptr<Watchdog>>(module, "Watchdog")
      .def(py::init([](std::string job, std::string program, int rank, int world, bool observing,
                       bool strict, double stall_seconds) {
        const Recorder::Identity identity{
            std::move(job), std::move(program), rank, world, observing, strict, stall_seconds};
        return std::make_shared<Watchdog>(identity, FlushPython);
      }));
  module.def("start_watching", &StartWatching, py::call_guard<py::gil_scoped_release>());
  module.def("set_phase", OnRecorder(&Recorder::SetPhase));
  module.def("set_step", OnRecorder(&Recorder::SetStep));
  module.def("enter_unit", OnRecorder(&Recorder::EnterUnit));
  module.def("end_route", OnRecorder(&Recorder::EndRoute));
  module.def("raised", OnRecorder(&Recorder::Raised));
  module.def("exiting", [] {
    if (const auto dog = CurrentWatchdog()) dog->recorder().Exited(watchdog::format::kStatusToCome);
  });
  DefineCollectives(module);
}

}  // namespace freestep
