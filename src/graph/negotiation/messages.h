// What replicas and the coordinator tell each other, and how it travels.
#pragma once

#include <string>

#include "hlo/ir/type.h"

namespace podling::graph {

using Words = std::vector<int64_t>;

inline constexpr int64_t kAnyPeer = -1;
inline constexpr int64_t kMoving = -1;

// A view that collectives depend on. See offsets.h.
struct SharedView {
  int64_t collective = 0;  // the first that does
  int64_t offset = 0;
  bool is_aligned = false;
};

struct Request {
  enum Kind : uint8_t {
    kCut,       // it waits until its collectives have been started
    kOffer,     // it is idle, and would run them for one that waits
    kWithdraw,  // it is no longer
    kSend,
    kReceive,
    kLeave,
  };

  // From this collective on, the replica needs these others too. Empty for all of them.
  struct Need {
    int64_t position;
    hlo::Ints replicas;
  };

  static Request decode(const Words& words);
  Words encode() const;

  Kind kind = kCut;
  int64_t replica = 0;
  int64_t replica_count = 0;
  int64_t generation = 0;  // how often it has left: a process may call launch() again

  // Of a cut or an offer.
  int64_t runs = 0;        // the responses of that kind which it has had
  bool is_shared = false;  // it ends a round, as it will on the others
  int64_t tail = 0;        // a digest of the ops after the last collective
  Words collectives;       // a digest of each
  Words ancestry;          // of each with its ancestors
  std::vector<Need> needs;
  std::vector<SharedView> views;

  // Of a transfer.
  int64_t id = 0;
  int64_t peer = kAnyPeer;
  int64_t channel = 0;
  int64_t type = 0;  // a digest
};

struct Response {
  enum Kind : uint8_t {
    kRun,
    kTransfer,
    kDiffers,  // from what a peer asks for
    kPeerLeft,
  };

  static Response decode(const Words& words);
  Words encode() const;

  Kind kind = kRun;
  int64_t id = 0;  // of a transfer, or 0
  // How many collectives to run. For none, run what comes before the first.
  int64_t count = 0;
  bool is_whole = false;  // with all ops after them
  // For each view that those depend on: the offset is kMoving if it differs between replicas.
  std::vector<SharedView> views;
  hlo::Ints replicas;  // that take part, ascending; empty for all
};

// A connection to the job's named queues, for one thread at a time.
class Queues {
 public:
  virtual ~Queues() = default;
  virtual void push(const std::string& name, const Words& message) = 0;
  // It waits for one.
  virtual Words pop(const std::string& name) = 0;
};

}  // namespace podling::graph
