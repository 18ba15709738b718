#pragma once

#include <utility>

namespace podling::hlo {

// The base of a class whose instances nest on a thread's stack, where the innermost one counts.
template <typename Derived>
class Scoped {
 public:
  ~Scoped() { innermost_ = outer_; }
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;

  // This thread's, or null.
  static Derived* innermost() { return static_cast<Derived*>(innermost_); }

 private:
  friend Derived;
  Scoped() = default;

  static inline thread_local Scoped* innermost_ = nullptr;
  Scoped* outer_ = std::exchange(innermost_, this);
};

}  // namespace podling::hlo
