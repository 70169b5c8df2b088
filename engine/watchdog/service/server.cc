#include "engine/watchdog/service/server.h"

#include <httplib.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <set>
#include <thread>

#include "engine/error.h"
#include "engine/watchdog/folder.h"
#include "engine/watchdog/service/views.h"
#include "engine/watchdog/service/wire.h"

namespace freestep::watchdog {
namespace {

using httplib::Request;
using httplib::Response;

constexpr std::chrono::milliseconds kRound(200);
constexpr size_t kLargestMessage = size_t{64} << 20;
constexpr size_t kShortestToken = 16;
constexpr const char* kText = "text/plain; charset=utf-8";
constexpr const char* kPage =
#include "page.inc"
    ;

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Log(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

bool IsLoopback(const std::string& host) {
  return host == "127.0.0.1" || host == "localhost" || host == "::1" || host == "[::1]";
}

// In a time that does not depend on where they differ.
bool SameSecret(const std::string& given, const std::string& wanted) {
  unsigned difference = given.size() == wanted.size() ? 0 : 1;
  for (size_t at = 0; at < wanted.size(); ++at) {
    difference |= static_cast<unsigned char>(wanted[at] ^ (at < given.size() ? given[at] : 0));
  }
  return difference == 0;
}

void Configure(httplib::Client& client, const std::string& token) {
  client.set_bearer_token_auth(token);
  client.set_connection_timeout(1);
  client.set_read_timeout(2);
  client.set_write_timeout(2);
}

std::string BodyOf(const httplib::Result& result, const Address& server) {
  if (result && result->status == 200) return result->body;
  throw Error("no answer from ", server.host, ":", server.port, ": ",
              result ? result->body.substr(0, 200) : httplib::to_string(result.error()));
}

void RunCommand(const std::string& command, const std::string& report) {
  FILE* input = popen(command.c_str(), "we");  // NOLINT(bugprone-command-processor): the user's own
  if (input != nullptr) std::fputs(report.c_str(), input);
  if (input == nullptr || pclose(input) != 0) Log("freestep: the --on-deadlock command failed\n");
}

class Service {
 public:
  explicit Service(ServerOptions options) : options_(std::move(options)), fleet_(RecordRoot()) {
    fleet_.Refresh(Now());
    // What had ended before is no news.
    for (const Job& job : fleet_.jobs()) {
      if (std::ranges::all_of(job.ranks, &Snapshot::gone)) told_[job.name] = job.verdict.finding;
    }
  }

  void Route(httplib::Server& server) {
    server.set_payload_max_length(kLargestMessage);
    server.set_default_headers(
        {{"X-Content-Type-Options", "nosniff"}, {"Cache-Control", "no-store"}});
    server.set_pre_routing_handler([this](const Request& request, Response& response) {
      using Handled = httplib::Server::HandlerResponse;
      if (Allowed(request)) return Handled::Unhandled;
      response.status = 401;
      response.set_content("freestep: this needs the service's token\n", kText);
      return Handled::Handled;
    });
    server.Get("/", [](const Request&, Response& response) {
      response.set_content(kPage, "text/html; charset=utf-8");
    });
    server.Get("/healthz",
               [](const Request&, Response& response) { response.set_content("ok\n", kText); });
    const auto view = [&](const char* path, std::string (*render)(const std::vector<Job>&),
                          const char* type) {
      server.Get(path, [this, render, type](const Request&, Response& response) {
        const std::lock_guard lock(mutex_);
        response.set_content(render(fleet_.jobs()), type);
      });
    };
    view("/jobs.json", AsJson, "application/json");
    view("/status", AsText, kText);
    view("/metrics", AsMetrics, "text/plain; version=0.0.4; charset=utf-8");
    server.Post("/relay", [this](const Request& request, Response& response) {
      try {
        std::vector<Snapshot> told = DecodeRanks(request.body);
        const std::lock_guard lock(mutex_);
        response.set_content(EncodeRanks(fleet_.Answer(told)), "application/octet-stream");
        fleet_.Hear(std::move(told), Now());
      } catch (const Error& error) {
        response.status = 400;
        response.set_content(error.what(), kText);
      }
    });
  }

  [[noreturn]] void Watch() {
    for (;; std::this_thread::sleep_for(kRound)) {
      const std::lock_guard lock(mutex_);
      fleet_.Refresh(Now());
      fleet_.GiveOrders();
      std::map<std::string, Finding> told;
      for (const Job& job : fleet_.jobs()) {
        const Finding finding = told[job.name] = job.verdict.finding;
        const auto before = told_.find(job.name);
        if (job.verdict.report.empty() || (before != told_.end() && before->second == finding)) {
          continue;
        }
        Log(AsText(job));
        if (finding != Finding::kDeadlock || options_.on_deadlock.empty()) continue;
        std::thread(RunCommand, options_.on_deadlock, AsText(job)).detach();
      }
      told_ = std::move(told);
    }
  }

  [[noreturn]] void Relay() {
    httplib::Client client(options_.relay_to.host, options_.relay_to.port);
    Configure(client, options_.token);
    for (bool failing = false;; std::this_thread::sleep_for(kRound)) {
      std::unique_lock lock(mutex_);
      const std::string news = EncodeRanks(fleet_.News());
      lock.unlock();
      try {
        // Under a JSON type, the library would spend its time compressing.
        std::vector<Snapshot> others = DecodeRanks(
            BodyOf(client.Post("/relay", news, "application/octet-stream"), options_.relay_to));
        failing = false;
        lock.lock();
        fleet_.Hear(std::move(others), Now());
      } catch (const Error& error) {
        if (!std::exchange(failing, true)) Log(absl::StrCat(error.what(), "\n"));
      }
    }
  }

 private:
  bool Allowed(const Request& request) const {
    if (request.method == "GET" && (request.path == "/" || request.path == "/healthz")) return true;
    if (!options_.token.empty()) {
      return SameSecret(request.get_header_value("Authorization"), "Bearer " + options_.token);
    }
    // A relay can end jobs, so it always needs the token. A web page can give its own name a
    // loopback address, and is then known by that name.
    const std::string host = request.get_header_value("Host");
    return request.method == "GET" &&
           (IsLoopback(host) || IsLoopback(host.substr(0, host.rfind(':'))));
  }

  ServerOptions options_;
  std::mutex mutex_;
  Fleet fleet_;
  std::map<std::string, Finding> told_;
};

}  // namespace

void Serve(const ServerOptions& options) {
  const Address& address = options.listen;
  const bool exposed = !IsLoopback(address.host) || !options.relay_to.host.empty();
  if ((exposed || !options.token.empty()) && options.token.size() < kShortestToken) {
    throw Error("a relay, or an address other than loopback, needs a token, and a token needs ",
                kShortestToken, " characters or more. Pass --token-file or set FREESTEP_TOKEN.");
  }
  std::signal(SIGPIPE, SIG_IGN);
  // Its threads run until the process ends.
  static Service& service = *new Service(options);
  httplib::Server server;
  service.Route(server);
  // The library's default would let a second service share the port.
  server.set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  const int port = address.port == 0 ? server.bind_to_any_port(address.host) : address.port;
  if (address.port == 0 ? port < 0 : !server.bind_to_port(address.host, port)) {
    throw Error("cannot listen on ", address.host, ":", address.port,
                ": it is taken, or not this host's");
  }
  Log(absl::StrCat("freestep: watching ", RecordRoot().string(), " at http://", address.host, ":",
                   port, "/\n"));
  std::thread(&Service::Watch, &service).detach();
  if (!options.relay_to.host.empty()) std::thread(&Service::Relay, &service).detach();
  server.listen_after_bind();
  throw Error("the server has stopped: ", SystemMessage());
}

std::string AskStatus(const Address& server, const std::string& token) {
  httplib::Client client(server.host, server.port);
  Configure(client, token);
  return BodyOf(client.Get("/status"), server);
}

}  // namespace freestep::watchdog
