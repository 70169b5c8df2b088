#pragma once

#include <string>

namespace freestep::watchdog {

struct Address {
  std::string host;  // empty for none
  int port = 0;
};

struct ServerOptions {
  Address listen;
  Address relay_to;
  std::string on_deadlock;  // for the shell
  std::string token;
};

// `freestep watch`. It returns only by throwing Error.
void Serve(const ServerOptions& options);

// The text of `freestep status`, from a server.
std::string AskStatus(const Address& server, const std::string& token);

}  // namespace freestep::watchdog
