#pragma once

#include "runtime/client.h"

namespace podling::runtime {

// Loads the plugin at `path` and starts its client with `options`.
std::unique_ptr<Client> make_pjrt_client(const std::string& path, const Attributes& options);

}  // namespace podling::runtime
