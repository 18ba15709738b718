#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace podling::graph {

struct HashWords {
  template <typename Words>
  size_t operator()(const Words& words) const {
    uint64_t hash = 0;
    for (const auto word : words) {
      hash = (hash ^ static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15;
      hash ^= hash >> 29;
    }
    return hash;
  }
};

// A thread-safe map of at most `capacity` entries that forgets those not used lately.
// A default-constructed `Value` means "absent".
template <typename Key, typename Value, typename Hash = HashWords>
class Cache {
 public:
  explicit Cache(size_t capacity) : generation_size_(capacity / 2) {}

  Value find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = young_.find(key); found != young_.end()) return found->second;
    auto node = old_.extract(key);
    if (node.empty()) return {};
    make_room();
    return young_.insert(std::move(node)).position->second;
  }

  // `make` runs with no lock held.
  template <typename Make>
  Value find_or_make(const Key& key, Make make) {
    Value value = find(key);
    if (!value) insert(key, value = make());
    return value;
  }

  void insert(Key key, Value value) {
    const std::scoped_lock lock(mutex_);
    make_room();
    young_.insert_or_assign(std::move(key), std::move(value));
  }

 private:
  void make_room() {
    if (young_.size() >= generation_size_) old_ = std::exchange(young_, {});
  }

  size_t generation_size_;
  std::mutex mutex_;
  std::unordered_map<Key, Value, Hash> young_;
  std::unordered_map<Key, Value, Hash> old_;
};

// Makes an object that is never destroyed: other threads may still use it while the process exits.
template <typename T, typename... Args>
T& immortal(Args&&... arguments) {
  return *new T(std::forward<Args>(arguments)...);
}

}  // namespace podling::graph
