#include "graph/negotiation/coordinator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

namespace podling::graph {
namespace {

using hlo::Ints;
using Runs = std::map<int64_t, std::tuple<int64_t, bool, Ints>>;  // count, is_whole and replicas

Request cut(int64_t replica, Words collectives, std::vector<Request::Need> needs = {{0, {}}}) {
  return {.replica = replica,
          .replica_count = 4,
          .is_shared = true,
          .collectives = collectives,
          .ancestry = std::move(collectives),
          .needs = std::move(needs)};
}

Request other(Request::Kind kind, int64_t replica, int64_t peer = kAnyPeer) {
  return {.kind = kind,
          .replica = replica,
          .replica_count = 4,
          .generation = kind == Request::kLeave ? 1 : 0,
          .id = 1,
          .peer = peer};
}

Coordinator::Responses responses_to(const std::vector<Request>& requests) {
  Coordinator coordinator;
  Coordinator::Responses all;
  for (const Request& request : requests) {
    for (const auto& [replica, it] : coordinator.handle(Request::decode(request.encode()))) {
      all.emplace_back(replica, Response::decode(it.encode()));
    }
  }
  return all;
}

void expect_in_any_order(std::vector<Request> requests, const Runs& expected) {
  do {
    Runs runs;
    for (const auto& [replica, it] : responses_to(requests)) {
      EXPECT_EQ(it.kind, Response::kRun);
      runs[replica] = {it.count, it.is_whole, it.replicas};
    }
    EXPECT_EQ(runs, expected);
  } while (std::ranges::next_permutation(requests, {}, &Request::replica).found);
}

Runs for_all(int64_t count, bool is_whole) {
  Runs runs;
  for (const int64_t replica : hlo::range(4)) runs[replica] = {count, is_whole, {}};
  return runs;
}

TEST(Coordinator, CutsAllWhereOneReads) {
  expect_in_any_order({cut(0, {7, 8}), cut(1, {7}), cut(2, {7, 8}), cut(3, {7, 8, 9})},
                      for_all(1, false));
}

TEST(Coordinator, EndsAProgramBeforeACollectiveWhoseAncestorsDiffer) {
  std::vector requests = {cut(0, {7, 8}), cut(1, {7, 8}), cut(2, {7, 8}), cut(3, {7, 8})};
  requests[2].ancestry[1] = 9;
  expect_in_any_order(requests, for_all(1, false));
  requests[2].ancestry[0] = 9;
  expect_in_any_order(requests, for_all(0, false));
}

TEST(Coordinator, KeepsAStepOverBothAxesOfAMeshWhole) {
  std::vector<Request> requests;
  for (const int64_t i : hlo::range(4)) {
    requests.push_back(cut(i, {7, 8, 7}, {{0, {i & 2, (i & 2) + 1}}, {1, {i & 1, (i & 1) + 2}}}));
  }
  expect_in_any_order(requests, for_all(3, true));
}

TEST(Coordinator, LetsASubgroupRunWithoutTheOthers) {
  const std::vector<Request::Need> needs = {{0, {0, 3}}, {1, {}}};
  expect_in_any_order({cut(0, {7, 8}, needs), cut(1, {8}), cut(3, {7, 8}, needs)},
                      {{0, {1, false, {0, 3}}}, {3, {1, false, {0, 3}}}});
}

TEST(Coordinator, TakesAnIdleReplicasOfferOnlyIfItShortensNothing) {
  std::vector requests = {cut(0, {7}), cut(1, {7, 8}), cut(2, {7, 8}), cut(3, {7, 8})};
  requests[0].kind = Request::kOffer;
  expect_in_any_order(requests, {});
  requests[0].collectives = requests[0].ancestry = {7, 8};
  expect_in_any_order(requests, for_all(2, true));
}

TEST(Coordinator, RefusesWhatDiffersOrHasLostItsPeer) {
  const auto kinds = [](const std::vector<Request>& requests) {
    std::vector<Response::Kind> found;
    for (const auto& [replica, it] : responses_to(requests)) found.push_back(it.kind);
    return found;
  };
  Request longer = other(Request::kReceive, 1, 0);
  longer.type = 5;
  const std::vector both(2, Response::kDiffers);
  EXPECT_EQ(kinds({cut(0, {7}), cut(1, {8})}), both);
  EXPECT_EQ(kinds({other(Request::kSend, 0, 1), longer}), both);
  EXPECT_EQ(kinds({cut(0, {7}), other(Request::kSend, 2, 1), other(Request::kLeave, 1)}),
            std::vector(2, Response::kPeerLeft));
}

}  // namespace
}  // namespace podling::graph
