#include "runtime/pjrt/plugin.h"

#include <dlfcn.h>

#include <filesystem>
#include <mutex>
#include <set>

#include "hlo/ir/error.h"

namespace podling::runtime {
namespace {

// The oldest API whose plugins read StableHLO 1.x text with batched gathers.
constexpr int kOldestMinorVersion = 57;

}  // namespace

Plugin Plugin::load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) hlo::fail("cannot load the PJRT plugin {}: {}", path, dlerror());
  auto* get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  hlo::require(get_api != nullptr, "{} is not a PJRT plugin: it does not export GetPjrtApi", path);

  const Plugin plugin{get_api()};
  hlo::require(plugin.api != nullptr, "the PJRT plugin {} returned no API", path);
  const PJRT_Api_Version& version = plugin.api->pjrt_api_version;
  hlo::require(
      version.major_version == PJRT_API_MAJOR && version.minor_version >= kOldestMinorVersion,
      "the PJRT plugin {} has API version {}.{}, but Podling needs {}.{} or a later {}.x. "
      "Install a release of the plugin that has it.",
      path, version.major_version, version.minor_version, PJRT_API_MAJOR, kOldestMinorVersion,
      PJRT_API_MAJOR);

  static std::mutex mutex;
  static std::set<const PJRT_Api*> initialized;
  const std::scoped_lock lock(mutex);
  if (!initialized.contains(plugin.api)) PJRT_CALL(plugin, Plugin_Initialize);
  initialized.insert(plugin.api);
  return plugin;
}

std::string Plugin::build() const {
  Dl_info library{};
  std::error_code unknown;
  const bool found = dladdr(reinterpret_cast<void*>(api->PJRT_Client_Compile), &library) != 0;
  return hlo::format(" API {} size {}", api->pjrt_api_version.minor_version,
                     found ? std::filesystem::file_size(library.dli_fname, unknown) : 0);
}

std::optional<std::string> Plugin::message(PJRT_Error* error) const {
  if (error == nullptr) return std::nullopt;
  PJRT_Error_Message_Args read{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error};
  api->PJRT_Error_Message(&read);
  std::string text(read.message, read.message_size);
  PJRT_Error_Destroy_Args destroy{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE,
                                  .error = error};
  api->PJRT_Error_Destroy(&destroy);
  return text;
}

void Plugin::check(PJRT_Error* error) const {
  if (const auto text = message(error)) throw hlo::Error(*text);
}

}  // namespace podling::runtime
