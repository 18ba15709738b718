#include "graph/negotiation/connection.h"

#include <future>
#include <map>
#include <thread>

#include "graph/cache.h"
#include "graph/negotiation/coordinator.h"

namespace podling::graph {
namespace {

constexpr const char* kRequests = "requests";
constexpr std::chrono::seconds kTimeToEnd{2};  // the store may have frozen

struct Connection {
  std::atomic<bool> is_open = false;
  std::function<std::unique_ptr<Queues>()> open;
  std::mutex mutex;
  std::unique_ptr<Queues> outgoing;
  std::map<std::string, std::future<void>> readers;  // by their queues
};
Connection& connection = immortal<Connection>();

std::string responses_of(int64_t replica) { return "responses/" + std::to_string(replica); }

// Until an empty message comes, or the store is gone, which the watchdog reports.
void read(const std::string& name, std::function<void(Queues&, const Words&)> handle) {
  std::packaged_task<void()> task([name, handle = std::move(handle)] {
    const std::unique_ptr<Queues> queues = connection.open();
    for (Words message; !(message = queues->pop(name)).empty();) handle(*queues, message);
  });
  const std::scoped_lock lock(connection.mutex);
  connection.readers[name] = task.get_future();
  std::thread(std::move(task)).detach();
}

}  // namespace

void connect(std::function<std::unique_ptr<Queues>()> open, bool coordinates) {
  connection.outgoing = open();
  connection.open = std::move(open);
  connection.is_open = true;
  if (!coordinates) return;
  read(kRequests, [coordinator = Coordinator()](Queues& queues, const Words& message) mutable {
    for (const auto& [replica, response] : coordinator.handle(Request::decode(message))) {
      queues.push(responses_of(replica), response.encode());
    }
  });
}

bool is_connected() { return connection.is_open; }

void disconnect() {
  if (!connection.is_open.exchange(false)) return;
  const std::scoped_lock lock(connection.mutex);
  for (const auto& [name, ended] : connection.readers) {
    if (ended.wait_for(std::chrono::seconds(0)) == std::future_status::ready) continue;
    connection.outgoing->push(name, {});
    ended.wait_for(kTimeToEnd);
  }
}

void send(const Request& request) {
  const std::scoped_lock lock(connection.mutex);
  connection.outgoing->push(kRequests, request.encode());
}

void listen(int64_t replica, std::function<void(const Response&)> obey) {
  read(responses_of(replica), [obey = std::move(obey)](Queues& /*queues*/, const Words& message) {
    obey(Response::decode(message));
  });
}

}  // namespace podling::graph
