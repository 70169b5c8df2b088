#include "engine/transport/collective/vote.h"

#include "engine/transport/collective/wire.h"

namespace freestep::collective {

std::string Vote::Encode() const {
  std::string message;
  Put<Standing>({&standing, 1}, message);
  Put<Request>(requests, message);
  Put<Edge>(edges, message);
  Put<int32_t>(dropped, message);
  return message;
}

Vote Vote::Decode(std::string_view message) {
  return {Take<Standing>(message).at(0), Take<Request>(message), Take<Edge>(message),
          Take<int32_t>(message)};
}

}  // namespace freestep::collective
