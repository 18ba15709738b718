// All who take part in a program must run the same collectives in it. Yet one replica may read a
// result early, and only the members of a subgroup record its collectives. So before any are
// started, each replica tells the coordinator which it has, and cuts its tape where that says.
#pragma once

#include <chrono>
#include <future>

#include "graph/device.h"
#include "graph/negotiation/messages.h"

namespace podling::graph {

// Something that a replica has asked for.
struct Negotiation {
  std::string what;  // for the watchdog
  std::promise<void> settled;
  std::shared_future<void> is_settled = settled.get_future();
  std::atomic<Response::Kind> response = Response::kRun;
};

// One end of a tensor's way from one replica to another. It is a program of its own.
struct Transfer : Negotiation {
  bool is_send = false;
  // Once it is settled, these are the replica at the other end and what has been received.
  int64_t peer = kAnyPeer;
  DataPtr data;
};
using TransferPtr = std::shared_ptr<Transfer>;

// A device's side of it. The device's lock guards it.
class Negotiator {
 public:
  explicit Negotiator(Device& device) : device_(device) {}

  // These two are called with the lock.
  bool is_needed() const;
  struct Outcome {
    uint64_t waited_for = 0;
    bool is_whole = false;  // the ops after the last collective have been started too
  };
  // Starts the tape's collectives. It lets go of the lock meanwhile.
  Outcome run_collectives(Device::Recording& recording, Device::Cut cut);

  // The watchdog calls it now and then. A replica that waits for something outside Podling would
  // else keep one that reads waiting for ever.
  void offer_if_idle();
  // It happens as soon as the peer has posted its end. A receiver's data only gives the type.
  void post(const TransferPtr& transfer, int64_t channel);
  void wait(const std::shared_ptr<Negotiation>& negotiation);
  // Waits for what it sends, and tells the others that it will serve them no more.
  void leave();

  // What a thread waits for, or null, and how many responses have come. It never waits itself.
  std::pair<std::shared_ptr<Negotiation>, int64_t> status();

 private:
  struct Round : Negotiation {
    Device::Cut cut{};
    std::optional<Device::Started> started;
    bool is_whole = false;
  };

  bool has_peers() const;
  Request request_of(Request::Kind kind);
  Request collectives(Request::Kind kind, bool is_shared);
  void obey(const Response& response);
  void run(const Response& response);
  void run(Transfer& transfer, const hlo::Ints& replicas);

  Device& device_;
  bool is_listening_ = false;
  int64_t generation_ = 0;
  int64_t runs_ = 0;
  std::shared_ptr<Round> round_;
  std::map<int64_t, TransferPtr> transfers_;  // by id
  int64_t last_id_ = 0;

  std::pair<uint64_t, size_t> idle_position_;
  std::chrono::steady_clock::time_point idle_since_;
  bool has_offered_ = false;

  std::mutex status_mutex_;
  std::shared_ptr<Negotiation> awaited_;
  std::atomic<int64_t> responses_ = 0;
};

}  // namespace podling::graph
