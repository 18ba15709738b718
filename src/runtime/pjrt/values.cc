#include "runtime/pjrt/values.h"

#include <algorithm>
#include <array>

namespace podling::runtime {
namespace {

// In the order of hlo::DType.
constexpr std::array kTypes = {
    PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_U8,       PJRT_Buffer_Type_U16,    PJRT_Buffer_Type_U32,
    PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_S8,       PJRT_Buffer_Type_S16,    PJRT_Buffer_Type_S32,
    PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_F8E4M3FN, PJRT_Buffer_Type_F8E5M2, PJRT_Buffer_Type_F16,
    PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,      PJRT_Buffer_Type_F64,    PJRT_Buffer_Type_C64,
    PJRT_Buffer_Type_C128};

PJRT_NamedValue to_named_value(const std::string& name, const Attribute& value) {
  PJRT_NamedValue named{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                        .name = name.data(),
                        .name_size = name.size(),
                        .value_size = 1};
  if (const auto* text = std::get_if<std::string>(&value)) {
    named.type = PJRT_NamedValue_kString;
    named.string_value = text->data();
    named.value_size = text->size();
  } else if (const auto* list = std::get_if<hlo::Ints>(&value)) {
    named.type = PJRT_NamedValue_kInt64List;
    named.int64_array_value = list->data();
    named.value_size = list->size();
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    named.type = PJRT_NamedValue_kInt64;
    named.int64_value = *integer;
  } else if (const auto* real = std::get_if<double>(&value)) {
    named.type = PJRT_NamedValue_kFloat;
    named.float_value = static_cast<float>(*real);
  } else {
    named.type = PJRT_NamedValue_kBool;
    named.bool_value = std::get<bool>(value);
  }
  return named;
}

Attribute to_attribute(const PJRT_NamedValue& named) {
  switch (named.type) {
    case PJRT_NamedValue_kString:
      return std::string(named.string_value, named.value_size);
    case PJRT_NamedValue_kInt64List:
      return hlo::Ints(named.int64_array_value, named.int64_array_value + named.value_size);
    case PJRT_NamedValue_kInt64:
      return named.int64_value;
    case PJRT_NamedValue_kFloat:
      return static_cast<double>(named.float_value);
    default:
      return named.bool_value;
  }
}

}  // namespace

PJRT_Buffer_Type buffer_type(hlo::DType dtype) { return kTypes[static_cast<size_t>(dtype)]; }

int64_t element_bytes(PJRT_Buffer_Type type) {
  const auto* found = std::ranges::find(kTypes, type);
  return found == kTypes.end() ? 0 : byte_size(static_cast<hlo::DType>(found - kTypes.begin()));
}

std::vector<PJRT_NamedValue> to_named_values(const Attributes& attributes) {
  std::vector<PJRT_NamedValue> values;
  for (const auto& [name, value] : attributes) values.push_back(to_named_value(name, value));
  return values;
}

PJRT_Program mlir_program(const std::string& module) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = const_cast<char*>(module.data()),
          .code_size = module.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

Attributes to_attributes(std::span<const PJRT_NamedValue> values) {
  Attributes attributes;
  for (const PJRT_NamedValue& named : values) {
    attributes.emplace(std::string(named.name, named.name_size), to_attribute(named));
  }
  return attributes;
}

DeviceInfo describe(Plugin plugin, PJRT_DeviceDescription* about) {
  const auto kind = PJRT_CALL(plugin, DeviceDescription_Kind, .device_description = about);
  const auto list = PJRT_CALL(plugin, DeviceDescription_Attributes, .device_description = about);
  return {
      PJRT_CALL(plugin, DeviceDescription_Id, .device_description = about).id,
      PJRT_CALL(plugin, DeviceDescription_ProcessIndex, .device_description = about).process_index,
      {kind.device_kind, kind.device_kind_size},
      to_attributes({list.attributes, list.num_attributes})};
}

DeviceInfo describe(Plugin plugin, PJRT_Device* device) {
  return describe(plugin,
                  PJRT_CALL(plugin, Device_GetDescription, .device = device).device_description);
}

}  // namespace podling::runtime
