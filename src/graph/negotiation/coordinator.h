// Decides which replicas run which of their collectives as one program, and pairs their transfers.
// Each gets its responses in the order of the decisions, so no two wait for each other on a device.
// Unless a replica is idle, what it decides does not depend on who asks first. It does no I/O.
#pragma once

#include <list>
#include <optional>

#include "graph/negotiation/messages.h"

namespace podling::graph {

class Coordinator {
 public:
  using Responses = std::vector<std::pair<int64_t, Response>>;  // each with its replica

  Responses handle(Request request);

 private:
  struct Replica {
    std::optional<Request> request;  // a cut or an offer
    int64_t runs = 0;
    int64_t generation = 0;
    bool is_refused = false;
  };

  // Those that a waiting replica needs for its collectives up to this one, and those that they do.
  hlo::Ints closure(int64_t root, int64_t position) const;
  // Returns the replicas for which nothing else would come of asking.
  hlo::Ints decide(int64_t root);
  void run(const hlo::Ints& replicas, int64_t count);
  std::vector<SharedView> merge_views(const hlo::Ints& replicas, int64_t count) const;
  void refuse_if_stuck(int64_t root, const hlo::Ints& peers);
  void pair(const Request& transfer);
  bool has_left(int64_t peer, const Request& request) const;
  bool is_stranded(const Request& transfer) const;

  std::vector<Replica> replicas_;
  std::list<Request> transfers_;  // unpaired, oldest first
  Responses responses_;
};

}  // namespace podling::graph
