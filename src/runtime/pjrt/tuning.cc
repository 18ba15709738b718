#include "runtime/pjrt/tuning.h"

#include <map>

namespace podling::runtime {
namespace {

std::map<std::string, Tuner>& tuners() {
  static auto* registered = new std::map<std::string, Tuner>();
  return *registered;
}

}  // namespace

void register_tuner(const std::string& platform, Tuner tuner) { tuners()[platform] = tuner; }

Tuning tune(const std::string& platform, const Plugin& plugin) {
  const auto found = tuners().find(platform);
  return found != tuners().end() ? found->second(plugin) : Tuning();
}

}  // namespace podling::runtime
