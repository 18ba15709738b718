#include "runtime/key_value.h"

#include <pjrt_c_api.h>

#include <algorithm>

namespace podling::runtime {
namespace {

using std::chrono::milliseconds;

template <typename Args>
PJRT_Error* error(const Args& call, PJRT_Error_Code code, const std::string& message) {
  return (*call.callback_error)(code, message.data(), message.size());
}

// No exception may cross into the plugin.
template <typename Args, typename Serve>
PJRT_Error* guarded(Args& call, Serve serve) {
  try {
    return serve(*static_cast<KeyValueStore*>(call.user_arg), std::string(call.key, call.key_size));
  } catch (const std::exception& raised) {
    return error(call, PJRT_Error_Code_UNAVAILABLE, raised.what());
  }
}

template <typename Args>
PJRT_Error* get(Args& call, milliseconds patience, PJRT_Error_Code if_absent) {
  return guarded(call, [&](KeyValueStore& store, const std::string& key) -> PJRT_Error* {
    const std::optional<std::string> value = store.get(key, patience);
    if (!value) return error(call, if_absent, "no process has set " + key);
    call.value = new char[value->size()];
    std::ranges::copy(*value, call.value);
    call.value_size = value->size();
    call.value_deleter_callback = [](char* bytes) { delete[] bytes; };
    return nullptr;
  });
}

}  // namespace

void connect(KeyValueStore& store, PJRT_Client_Create_Args& create) {
  create.kv_get_user_arg = create.kv_try_get_user_arg = create.kv_put_user_arg = &store;
  create.kv_get_callback = [](PJRT_KeyValueGetCallback_Args* call) {
    return get(*call, milliseconds(call->timeout_in_ms), PJRT_Error_Code_DEADLINE_EXCEEDED);
  };
  create.kv_try_get_callback = [](PJRT_KeyValueTryGetCallback_Args* call) {
    return get(*call, milliseconds(0), PJRT_Error_Code_NOT_FOUND);
  };
  create.kv_put_callback = [](PJRT_KeyValuePutCallback_Args* call) {
    return guarded(*call, [&](KeyValueStore& target, const std::string& key) -> PJRT_Error* {
      target.put(key, {call->value, call->value_size});
      return nullptr;
    });
  };
}

}  // namespace podling::runtime
