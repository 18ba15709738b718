// This process's part in the negotiation: the threads that wait for messages.
#pragma once

#include <functional>
#include <memory>

#include "graph/negotiation/messages.h"

namespace podling::graph {

// Until then, and in a job of one replica, steps start without asking. One process `coordinates`.
void connect(std::function<std::unique_ptr<Queues>()> open, bool coordinates);
bool is_connected();
// Ends the threads, once all replicas have finished.
void disconnect();

void send(const Request& request);
// Calls `obey` for each of the replica's responses, in order, on a thread of its own.
void listen(int64_t replica, std::function<void(const Response&)> obey);

}  // namespace podling::graph
