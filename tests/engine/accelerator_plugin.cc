// The CPU plugin, as strict as libtpu or the CUDA plugin, whichever PJRT_DEVICE names. It prints
// the options that it was created with. tests/job/test_accelerator_plugin.py builds it.
#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <span>
#include <string>

namespace {

const PJRT_Api* cpu = nullptr;
int64_t nodes = 1;

bool is_tpu() { return std::string_view(std::getenv("PJRT_DEVICE")) == "TPU"; }

[[noreturn]] void die(std::string_view why) {
  std::cerr << why << "\n";
  std::_Exit(3);
}

PJRT_CallbackError report = [](PJRT_Error_Code, const char* text, size_t size) -> PJRT_Error* {
  die({text, size});
};

std::map<std::string, PJRT_NamedValue_Type> known_options() {
  if (is_tpu()) return {{"max_inflight_computations", PJRT_NamedValue_kInt64}};
  return {{"allocator", PJRT_NamedValue_kString}, {"memory_fraction", PJRT_NamedValue_kFloat},
          {"preallocate", PJRT_NamedValue_kBool}, {"visible_devices", PJRT_NamedValue_kInt64List},
          {"node_id", PJRT_NamedValue_kInt64},    {"num_nodes", PJRT_NamedValue_kInt64}};
}

void exchange_topologies(const PJRT_Client_Create_Args& create, int64_t node) {
  const std::string own = "topology/" + std::to_string(node);
  PJRT_KeyValuePutCallback_Args put{.key = own.data(),
                                    .key_size = own.size(),
                                    .value = own.data(),
                                    .value_size = own.size(),
                                    .callback_error = &report,
                                    .user_arg = create.kv_put_user_arg};
  create.kv_put_callback(&put);
  const std::string other = "topology/" + std::to_string(1 - node);
  PJRT_KeyValueGetCallback_Args get{.key = other.data(),
                                    .key_size = other.size(),
                                    .timeout_in_ms = 300'000,
                                    .callback_error = &report,
                                    .user_arg = create.kv_get_user_arg};
  create.kv_get_callback(&get);
  if (std::string_view(get.value, get.value_size) != other) die("a topology was changed");
  get.value_deleter_callback(get.value);
}

PJRT_Error* create_client(PJRT_Client_Create_Args* create) {
  int64_t node = 0;
  for (const PJRT_NamedValue& it : std::span(create->create_options, create->num_options)) {
    const std::string name(it.name, it.name_size);
    const auto known = known_options();
    if (!known.contains(name) || known.at(name) != it.type) die("unexpected option " + name);
    if (it.type == PJRT_NamedValue_kInt64) std::cout << name << "=" << it.int64_value << "\n";
    if (it.type == PJRT_NamedValue_kFloat) std::cout << name << "=" << it.float_value << "\n";
    if (name == "node_id") node = it.int64_value;
    if (name == "num_nodes") nodes = it.int64_value;
  }
  std::cout.flush();
  if (nodes > 1) exchange_topologies(*create, node);
  create->num_options = 0;
  return cpu->PJRT_Client_Create(create);
}

PJRT_Error* compile(PJRT_Client_Compile_Args* call) {
  const std::string_view options(call->compile_options, call->compile_options_size);
  using std::literals::operator""sv;
  if (nodes > 1 && options.find("xla_gpu_shard_autotuning\x12\x02\x10\x00"sv) == options.npos) {
    die("waiting for the other processes' autotuning results");
  }
  return cpu->PJRT_Client_Compile(call);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = [] {
    void* library = dlopen(CPU_PLUGIN, RTLD_NOW | RTLD_LOCAL);
    cpu = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
    PJRT_Api changed = *cpu;
    changed.PJRT_Client_Create = create_client;
    changed.PJRT_Client_Compile = compile;
    changed.PJRT_Client_PlatformName = [](PJRT_Client_PlatformName_Args* call) -> PJRT_Error* {
      const std::string_view name = is_tpu() ? "tpu" : "cuda";
      call->platform_name = name.data();
      call->platform_name_size = name.size();
      return nullptr;
    };
    return changed;
  }();
  return &api;
}
