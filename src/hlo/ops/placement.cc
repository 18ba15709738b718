#include "hlo/ops/placement.h"

namespace podling::hlo {
namespace {

std::string attribute(std::string_view name, Memory memory) {
  return format("mhlo.frontend_attributes = {{{} = \"{}\"}}", name,
                memory == Memory::kHost ? "pinned_host" : "device");
}

}  // namespace

Value request_placement(const Value& x, Memory memory) {
  return emit({.name = "stablehlo.convert",
               .attributes = attribute("requested_placement", memory),
               .detail = memory},
              {x}, x.type);
}

Value place(const Value& x, Memory memory) {
  return emit({"stablehlo.custom_call",
               "call_target_name = \"annotate_device_placement\", has_side_effect = true, " +
                   attribute("_xla_buffer_placement", memory)},
              {x}, x.type);
}

}  // namespace podling::hlo
