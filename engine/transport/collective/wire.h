// Plain values in a message between two ranks of one build.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "engine/error.h"

namespace freestep::collective {

template <class Value>
  requires std::has_unique_object_representations_v<Value>
void Put(std::span<const Value> values, std::string& message) {
  const auto count = static_cast<uint32_t>(values.size());
  message.append(reinterpret_cast<const char*>(&count), sizeof count);
  message.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

inline std::string_view TakeBytes(size_t bytes, std::string_view& message) {
  if (bytes > message.size()) {
    throw Error("another rank's message is malformed. Run one version of freestep on all hosts.");
  }
  const std::string_view taken = message.substr(0, bytes);
  message.remove_prefix(bytes);
  return taken;
}

// Takes what Put has appended off the front of `message`.
template <class Value>
std::vector<Value> Take(std::string_view& message) {
  uint32_t count = 0;
  TakeBytes(sizeof count, message).copy(reinterpret_cast<char*>(&count), sizeof count);
  const std::string_view bytes = TakeBytes(count * sizeof(Value), message);
  std::vector<Value> values(count);
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

}  // namespace freestep::collective
