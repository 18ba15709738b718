// What belongs to the process as a whole: its environment and whether it was forked.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

namespace podling::runtime {

// Every environment variable that Podling reads or sets, in C++ or in Python.
// docs/configuration.md describes each.
inline constexpr std::array kVariables = {
    "CPU_NUM_DEVICES",
    "XLA_USE_SPMD",
    "PODLING_DEVICES_PER_PROCESS",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PODLING_STORE",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_RESTART_COUNT",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "PJRT_DEVICE",
    "PJRT_LIBRARY_PATH",
    "TF_CPP_MIN_LOG_LEVEL",
    "TPU_LIBRARY_PATH",
    "TPU_SKIP_MDS_QUERY",
    "XLA_DOWNCAST_BF16",
    "XLA_USE_BF16",
};

// The value of a variable listed above; an empty one counts as unset.
std::optional<std::string> variable(std::string_view name);
// False if the variable is unset, "0" or "false".
bool flag(std::string_view name);

// XLA's threads do not survive fork(), so a child must not touch a client that its parent started.
void note_client_started();
bool forked_from_client();

}  // namespace podling::runtime
