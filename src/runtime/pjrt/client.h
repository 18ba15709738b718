#pragma once

#include "runtime/client.h"
#include "runtime/key_value.h"

namespace podling::runtime {

// Loads the plugin at `path` and starts its client with `options`. The clients of a job with
// several processes find each other through `store`.
std::unique_ptr<Client> make_pjrt_client(const std::string& path, const Attributes& options,
                                         std::shared_ptr<KeyValueStore> store = nullptr);

}  // namespace podling::runtime
