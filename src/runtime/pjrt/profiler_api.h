// The layout of PJRT's profiler extension, whose headers no plugin package ships. In XLA they are
// pjrt/c/pjrt_c_api_profiler_extension.h and backends/profiler/plugin/profiler_c_api.h.
#pragma once

#include <pjrt_c_api.h>

namespace podling::runtime::profiler {

struct Session;
struct Error;

struct ErrorArgs {
  size_t struct_size = sizeof(ErrorArgs);
  void* reserved = nullptr;
  Error* error = nullptr;
  const char* message = nullptr;
  size_t message_size = 0;
};

struct CreateArgs {
  size_t struct_size = sizeof(CreateArgs);
  const char* options = nullptr;
  size_t options_size = 0;
  Session* session = nullptr;
};

struct SessionArgs {
  size_t struct_size = sizeof(SessionArgs);
  Session* session = nullptr;
};

struct CollectArgs {
  size_t struct_size = sizeof(CollectArgs);
  Session* session = nullptr;
  char* buffer = nullptr;
  size_t buffer_size = 0;
};

struct Api {
  size_t struct_size;
  void* reserved;
  void (*error_destroy)(ErrorArgs*);
  void (*error_message)(ErrorArgs*);
  void* error_code;
  Error* (*create)(CreateArgs*);
  Error* (*destroy)(SessionArgs*);
  Error* (*start)(SessionArgs*);
  Error* (*stop)(SessionArgs*);
  Error* (*collect)(CollectArgs*);
};

struct Extension {
  PJRT_Extension_Base base;
  const Api* api;
};

}  // namespace podling::runtime::profiler
