#include "engine/layout/model.h"

#include <functional>

#include "absl/strings/str_cat.h"

namespace freestep {

uint64_t Digest(const Model& model) {
  std::string text;
  for (const ParamInfo& param : model.params) {
    absl::StrAppend(&text, param.numel, param.dtype, param.trainable ? "+" : "-");
  }
  // absl::Hash is seeded anew in each process.
  return std::hash<std::string>()(text);
}

}  // namespace freestep
