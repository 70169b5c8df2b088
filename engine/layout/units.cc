#include "engine/layout/units.h"

#include <algorithm>
#include <map>
#include <utility>

namespace freestep {
namespace {

// Bounds what a write to one persistent parameter makes every rank fetch again.
constexpr int64_t kPersistentBlockNumel = int64_t{1} << 20;
// A list this long is a stack wherever it is. A shorter one inside a layer is part of that layer.
constexpr int kLongStack = 4;

struct Subtree {
  int64_t numel = 0;  // without persistent parameters
  bool has_params = false;
  int children = 0;  // those with parameters
  bool has_list = false;
  bool has_long_stack = false;
};

std::vector<Subtree> Measure(const Model& model) {
  std::vector<Subtree> trees(model.modules.size());
  for (auto id = static_cast<ModuleId>(trees.size()) - 1; id >= 0; --id) {
    const ModuleInfo& module = model.modules[id];
    Subtree& tree = trees[id];
    for (const ParamId param : module.params) {
      tree.has_params = true;
      if (!model.params[param].persistent) tree.numel += model.params[param].numel;
    }
    const bool list = module.kind == ModuleKind::kList;
    tree.has_list |= list && tree.children >= 2;
    tree.has_long_stack |=
        (list || module.kind == ModuleKind::kSequence) && tree.children >= kLongStack;
    if (module.parent < 0 || !tree.has_params) continue;
    Subtree& parent = trees[module.parent];
    parent.numel += tree.numel;
    parent.has_params = true;
    ++parent.children;
    parent.has_list |= tree.has_list;
    parent.has_long_stack |= tree.has_long_stack;
  }
  return trees;
}

// For each module, the one whose call fetches its parameters: itself, or an ancestor taken whole.
std::vector<ModuleId> ChooseHeads(const Model& model, const std::vector<Subtree>& trees,
                                  int64_t budget) {
  std::vector<ModuleId> heads(trees.size());
  std::vector<bool> whole(trees.size());
  std::vector<bool> in_list(trees.size());
  for (ModuleId id = 0; id < std::ssize(trees); ++id) {
    const ModuleInfo& module = model.modules[id];
    const Subtree& tree = trees[id];
    const bool root = module.parent < 0;
    if (!root && whole[module.parent]) {
      heads[id] = heads[module.parent];
      whole[id] = true;
      continue;
    }
    heads[id] = id;
    in_list[id] =
        !root && (in_list[module.parent] || model.modules[module.parent].kind == ModuleKind::kList);
    const bool stacked = tree.has_long_stack || (tree.has_list && !in_list[id]);
    whole[id] = module.kind == ModuleKind::kLeaf ||
                (!root && module.kind != ModuleKind::kList && !stacked && tree.numel <= budget / 2);
  }
  return heads;
}

BlockId AddBlock(Layout& layout, bool persistent) {
  layout.blocks.emplace_back().persistent = persistent;
  return static_cast<BlockId>(layout.blocks.size()) - 1;
}

void AddParam(Layout& layout, BlockId block_id, ParamId id) {
  const ParamInfo& param = layout.model.params[id];
  Block& block = layout.blocks[block_id];
  auto match = std::ranges::find_if(block.units, [&](UnitId unit) {
    const ParamInfo& first = layout.model.params[layout.units[unit].params.front()];
    return first.dtype == param.dtype && first.trainable == param.trainable;
  });
  if (match == block.units.end()) {
    match = block.units.insert(match, static_cast<UnitId>(layout.units.size()));
    layout.units.emplace_back().block = block_id;
  }
  Unit& unit = layout.units[*match];
  const int64_t offset = Aligned(unit.bytes);
  layout.places[id] = {*match, offset};
  unit.params.push_back(id);
  unit.bytes = offset + param.numel * param.element_bytes;
  unit.numel += param.numel;
  block.numel += param.numel;
}

// The module that all of the unit's parameters are in.
std::string NameOf(const Layout& layout, const Unit& unit) {
  const ParamInfo& first = layout.model.params[unit.params.front()];
  std::string name = first.name;
  for (const ParamId param : unit.params) {
    const std::string& other = layout.model.params[param].name;
    while (!name.empty() && other != name && !other.starts_with(name + ".")) {
      const size_t dot = name.rfind('.');
      name.resize(dot == std::string::npos ? 0 : dot);
    }
  }
  if (name.empty()) name = first.name + " and others";
  if (layout.blocks[unit.block].persistent) name = "persistent, " + name;
  return first.trainable ? name : name + " (frozen)";
}

}  // namespace

Layout BuildLayout(Model description, int64_t budget) {
  Layout layout;
  layout.model = std::move(description);
  const Model& model = layout.model;
  const std::vector<Subtree> trees = Measure(model);
  const std::vector<ModuleId> heads = ChooseHeads(model, trees, budget);

  std::vector<std::vector<ModuleId>> users(model.params.size());
  for (ModuleId id = 0; id < std::ssize(heads); ++id) {
    if (model.modules[heads[id]].kind == ModuleKind::kList) continue;
    for (const ParamId param : model.modules[id].params) {
      if (!std::ranges::contains(users[param], heads[id])) users[param].push_back(heads[id]);
    }
  }

  // Parameters with the same users share a block. One with none, in a bare list, is alone.
  layout.places.resize(model.params.size());
  std::map<std::vector<ModuleId>, BlockId> block_of_users;
  std::vector<std::vector<BlockId>> blocks_of_head(heads.size());
  BlockId persistent = -1;
  for (ParamId param = 0; param < std::ssize(users); ++param) {
    if (model.params[param].persistent) {
      if (persistent < 0 || layout.blocks[persistent].numel >= kPersistentBlockNumel) {
        persistent = AddBlock(layout, true);
      }
      AddParam(layout, persistent, param);
      continue;
    }
    if (users[param].empty() || !block_of_users.contains(users[param])) {
      const BlockId block = block_of_users[users[param]] = AddBlock(layout, false);
      for (const ModuleId head : users[param]) blocks_of_head[head].push_back(block);
    }
    AddParam(layout, block_of_users[users[param]], param);
  }
  for (Unit& unit : layout.units) unit.name = NameOf(layout, unit);

  for (ModuleId id = 0; id < std::ssize(heads); ++id) {
    const bool called = model.modules[id].kind != ModuleKind::kList;
    if (heads[id] == id && called && trees[id].numel > 0) {
      layout.sites.push_back({id, std::move(blocks_of_head[id])});
    }
  }
  return layout;
}

uint64_t Digest(const Layout& layout) {
  uint64_t digest = 0;
  for (const Place& place : layout.places) digest = Mix(Mix(digest, place.unit), place.offset);
  return digest;
}

}  // namespace freestep
