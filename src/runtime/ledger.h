#pragma once

#include <atomic>

#include "runtime/client.h"

namespace podling::runtime {

// Counts one device's memory, for runtimes that do not. Thread-safe.
class Ledger {
 public:
  // A buffer's bytes, until it dies or a program consumes it.
  class Charge {
   public:
    // With no ledger it counts nothing.
    Charge(Ledger* ledger, int64_t bytes) : ledger_(ledger), bytes_(ledger ? bytes : 0) {
      if (ledger_ != nullptr) ledger_->reach(ledger_->used_ += bytes);
    }
    ~Charge() { release(); }
    Charge(const Charge&) = delete;
    Charge& operator=(const Charge&) = delete;

    void release() {
      if (ledger_ != nullptr) ledger_->used_ -= bytes_.exchange(0);
    }

   private:
    Ledger* ledger_;
    std::atomic<int64_t> bytes_;
  };

  // A program has begun, which needs this much beside its arguments and results.
  void add_temporaries(int64_t bytes) { reach(used_ + bytes); }

  MemoryStats stats() const {
    const int64_t used = used_;
    return {used, std::max(used, peak_.load()), std::nullopt};
  }

 private:
  void reach(int64_t bytes) {
    for (int64_t peak = peak_; peak < bytes && !peak_.compare_exchange_weak(peak, bytes);) {
    }
  }

  std::atomic<int64_t> used_ = 0;
  std::atomic<int64_t> peak_ = 0;
};

}  // namespace podling::runtime
