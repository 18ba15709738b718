#pragma once

#include <chrono>
#include <optional>
#include <string>

struct PJRT_Client_Create_Args;

namespace podling::runtime {

// Shared by the processes of a job. Plugins call it from any thread.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  virtual void put(const std::string& key, const std::string& value) = 0;
  // Nothing if the key is still absent after `patience`.
  virtual std::optional<std::string> get(const std::string& key,
                                         std::chrono::milliseconds patience) = 0;
};

// Sets the callbacks through which the client will use `store`, which must outlive it.
void connect(KeyValueStore& store, PJRT_Client_Create_Args& create);

}  // namespace podling::runtime
