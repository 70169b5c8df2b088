// Small model descriptions for tests.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/layout/model.h"

namespace freestep {

class ModelBuilder {
 public:
  static constexpr ModuleId kRoot = 0;

  ModelBuilder() { model_.modules.emplace_back(); }

  ModuleId Module(ModuleId parent, ModuleKind kind = ModuleKind::kPlain) {
    model_.modules.push_back({kind, parent, {}});
    return static_cast<ModuleId>(model_.modules.size()) - 1;
  }

  // A trainable fp32 parameter, to be adjusted through `info`.
  ParamId Param(ModuleId module, int64_t numel) {
    const auto id = static_cast<ParamId>(model_.params.size());
    model_.params.push_back({std::to_string(id), numel, 4, "float32", true, false});
    Tie(module, id);
    return id;
  }

  // A module with one parameter.
  ParamId Linear(ModuleId parent, int64_t numel) { return Param(Module(parent), numel); }

  void Tie(ModuleId module, ParamId param) { model_.modules[module].params.push_back(param); }
  ParamInfo& info(ParamId param) { return model_.params[param]; }
  const Model& model() const { return model_; }

 private:
  Model model_;
};

// A list of layers with one parameter each. Layer i is parameter, unit and block i.
inline Model Stack(int layers, int64_t numel) {
  ModelBuilder builder;
  const ModuleId list = builder.Module(ModelBuilder::kRoot, ModuleKind::kList);
  for (int layer = 0; layer < layers; ++layer) builder.Linear(list, numel);
  return builder.model();
}

}  // namespace freestep
