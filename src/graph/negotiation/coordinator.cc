#include "graph/negotiation/coordinator.h"

#include <algorithm>
#include <utility>

namespace podling::graph {
namespace {

int64_t common_length(const Request& a, const Request& b) {
  return std::ranges::mismatch(a.collectives, b.collectives).in1 - a.collectives.begin();
}

bool needs_first(const Request& request, int64_t replica) {
  const hlo::Ints& group = request.needs.at(0).replicas;
  return group.empty() || std::ranges::count(group, replica) > 0;
}

bool accepts(const Request& a, const Request& b) {
  return a.kind != b.kind && a.channel == b.channel &&
         (a.peer == kAnyPeer ? a.replica != b.replica : a.peer == b.replica);
}

}  // namespace

Coordinator::Responses Coordinator::handle(Request request) {
  if (replicas_.empty()) replicas_.resize(request.replica_count);
  Replica& replica = replicas_.at(request.replica);
  if (request.kind == Request::kSend || request.kind == Request::kReceive) {
    pair(request);
  } else if (request.kind == Request::kLeave || request.kind == Request::kWithdraw) {
    replica.request.reset();
    replica.generation = request.generation;
  } else if (request.runs == replica.runs) {  // else a response is on its way, and it asks again
    replica.request = std::move(request);
  }

  transfers_.remove_if([this](const Request& it) {
    if (!is_stranded(it)) return false;
    responses_.emplace_back(it.replica, Response{Response::kPeerLeft, it.id});
    return true;
  });
  std::vector<bool> is_decided(replicas_.size());
  for (int64_t root = 0; root < std::ssize(replicas_); ++root) {
    const std::optional<Request>& own = replicas_[root].request;
    if (is_decided[root] || !own || own->kind != Request::kCut) continue;
    for (const int64_t it : decide(root)) is_decided[it] = true;
  }
  return std::exchange(responses_, {});
}

hlo::Ints Coordinator::closure(int64_t root, int64_t position) const {
  const Request& first = replicas_[root].request.value();
  hlo::Ints found = {root};
  std::vector<bool> is_found(replicas_.size());
  is_found[root] = true;
  for (size_t i = 0; i < found.size(); ++i) {
    const std::optional<Request>& request = replicas_[found[i]].request;
    if (!request || common_length(first, *request) <= position) continue;
    for (const auto& [from, group] : request->needs) {
      if (from > position) break;
      if (group.empty()) return hlo::range(std::ssize(replicas_));
      for (const int64_t peer : group) {
        if (!is_found.at(peer)) found.push_back(peer);
        is_found[peer] = true;
      }
    }
  }
  std::ranges::sort(found);
  return found;
}

// The longest run of collectives that the root has in common with all whom it then needs.
hlo::Ints Coordinator::decide(int64_t root) {
  const Request& own = replicas_[root].request.value();
  hlo::Ints members;
  int64_t count = 0;
  for (size_t i = 0; i < own.needs.size() && count == own.needs[i].position; ++i) {
    hlo::Ints needed = closure(root, count);
    int64_t end =
        i + 1 < own.needs.size() ? own.needs[i + 1].position : std::ssize(own.collectives);
    // One that is idle may yet record more.
    int64_t offered = end;
    for (const int64_t peer : needed) {
      const std::optional<Request>& its = replicas_[peer].request;
      int64_t& limit = its && its->kind == Request::kCut ? end : offered;
      limit = std::min(limit, its ? common_length(own, *its) : 0);
    }
    if (end > count && offered >= end) {
      members = needed;
      count = end;
      continue;
    }
    const auto is_gone = [&](int64_t peer) { return has_left(peer, own); };
    if (end > count && std::ranges::none_of(needed, is_gone)) return needed;
    if (count > 0) break;
    refuse_if_stuck(root, needed);
    return {};
  }
  run(members, count);
  return members;
}

void Coordinator::run(const hlo::Ints& replicas, int64_t count) {
  const Request first = replicas_[replicas[0]].request.value();
  // A TPU may hang unless all compute a collective's operands alike. So the program ends before one
  // that they do not, and if that is the first, each computes its operands by itself.
  for (const int64_t replica : replicas) {
    const Words& its = replicas_[replica].request.value().ancestry;
    count = std::min(count, std::ranges::mismatch(its, first.ancestry).in1 - its.begin());
  }
  bool is_all = true;
  bool is_shared = false;
  bool has_one_tail = true;
  for (const int64_t replica : replicas) {
    const Request& its = replicas_[replica].request.value();
    is_all &= std::ssize(its.collectives) == count;
    is_shared |= its.is_shared;
    has_one_tail &= its.tail == first.tail;
  }
  Response response{.count = count,
                    .is_whole = is_all && (is_shared || has_one_tail),
                    .replicas = replicas.size() < replicas_.size() ? replicas : hlo::Ints()};
  response.views = merge_views(replicas, count);
  for (const int64_t replica : replicas) {
    replicas_[replica].request.reset();
    ++replicas_[replica].runs;
    responses_.emplace_back(replica, response);
  }
}

// Offsets differ when each takes its own chunk of a tensor. If none do, it gives no views.
std::vector<SharedView> Coordinator::merge_views(const hlo::Ints& replicas, int64_t count) const {
  std::vector<SharedView> merged;
  for (const int64_t replica : replicas) {
    std::vector<SharedView> views = replicas_[replica].request.value().views;
    std::erase_if(views, [&](const SharedView& it) { return it.collective >= count; });
    if (replica == replicas[0]) merged = views;
    if (views.size() != merged.size()) return {};
    for (size_t i = 0; i < views.size(); ++i) {
      if (views[i].offset != merged[i].offset) merged[i].offset = kMoving;
      merged[i].is_aligned &= views[i].is_aligned;
    }
  }
  if (std::ranges::count(merged, kMoving, &SharedView::offset) == 0) return {};
  return merged;
}

void Coordinator::refuse_if_stuck(int64_t root, const hlo::Ints& peers) {
  Replica& replica = replicas_[root];
  const Request& own = replica.request.value();
  for (const int64_t peer : peers) {
    const std::optional<Request>& its = replicas_[peer].request;
    const bool differs = its && needs_first(*its, root) && common_length(own, *its) == 0;
    if ((differs || has_left(peer, own)) && !std::exchange(replica.is_refused, true)) {
      responses_.emplace_back(root, Response{differs ? Response::kDiffers : Response::kPeerLeft});
    }
  }
}

void Coordinator::pair(const Request& transfer) {
  const auto other = std::ranges::find_if(transfers_, [&](const Request& it) {
    return accepts(it, transfer) && accepts(transfer, it);
  });
  if (other == transfers_.end()) return transfers_.push_back(transfer);
  Response response{.kind = other->type == transfer.type ? Response::kTransfer : Response::kDiffers,
                    .replicas = {transfer.replica, other->replica}};
  std::ranges::sort(response.replicas);
  for (const Request* it : {&transfer, &std::as_const(*other)}) {
    response.id = it->id;
    responses_.emplace_back(it->replica, response);
  }
  transfers_.erase(other);
}

bool Coordinator::has_left(int64_t peer, const Request& request) const {
  return replicas_.at(peer).generation > request.generation;
}

bool Coordinator::is_stranded(const Request& transfer) const {
  if (transfer.peer != kAnyPeer) return has_left(transfer.peer, transfer);
  return std::ranges::all_of(hlo::range(std::ssize(replicas_)), [&](int64_t peer) {
    return peer == transfer.replica || has_left(peer, transfer);
  });
}

}  // namespace podling::graph
