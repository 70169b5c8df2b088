// What the engine is told about a model. Every rank gives the same description.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace freestep {

// Indices into Model::params and Model::modules.
using ParamId = int32_t;
using ModuleId = int32_t;

struct ParamInfo {
  std::string name;
  int64_t numel = 0;
  int64_t element_bytes = 4;
  std::string dtype;
  bool trainable = false;   // an optimizer writes it
  bool persistent = false;  // small enough to stay on every rank
};

enum class ModuleKind : uint8_t {
  kPlain,
  kLeaf,      // the user asked that it be fetched whole
  kSequence,  // is called, and calls its children in turn
  kList,      // holds children or parameters, and is never called
};

struct ModuleInfo {
  ModuleKind kind = ModuleKind::kPlain;
  ModuleId parent = -1;
  std::vector<ParamId> params;  // its own; a tied parameter is in several modules
};

struct Model {
  std::vector<ParamInfo> params;    // each in at least one module
  std::vector<ModuleInfo> modules;  // the root first, and a parent before its children
};

// Rounds up to a boundary that suits vector code.
constexpr int64_t Aligned(int64_t bytes) { return (bytes + 63) / 64 * 64; }

// Folds `value` into a digest that depends on order, and is the same in every process.
constexpr uint64_t Mix(uint64_t digest, uint64_t value) { return digest * 1000003 + value + 1; }

// Equal on two ranks only if their parameters agree in order, size, type and role.
uint64_t Digest(const Model& model);

}  // namespace freestep
