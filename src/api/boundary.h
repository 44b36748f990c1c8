// What every function of the C API does at its edge: check pointers, and let no exception out.
#pragma once

#include <kiln/core.h>

#include <cstddef>
#include <cstring>

#include "support/error.h"

namespace kiln::api {

const char* last_error();

// Keeps the message of the exception being handled for last_error(), and returns its status.
kiln_status record_current_exception() noexcept;

template <typename Body>
kiln_status guarded(const Body& body) noexcept {
  try {
    body();
    return KILN_OK;
  } catch (...) {
    return record_current_exception();
  }
}

template <typename T>
T& required(T* pointer, const char* name, const char* remedy) {
  if (pointer == nullptr) fail(KILN_INVALID_ARGUMENT, "{} is NULL; pass {}", name, remedy);
  return *pointer;
}

// A struct from a later release is accepted if the fields that this one lacks are all zero.
void check_struct_size(const void* object, std::size_t known_bytes, const char* name,
                       const char* type);

// For a struct that starts with its own size.
template <typename T>
const T& required_struct(const T* pointer, const char* name, const char* type) {
  check_struct_size(pointer, sizeof(T), name, type);
  return *pointer;
}

// C lets an enum hold any int, but C++ may not read one that is out of range.
template <typename Enum>
int value_of(const Enum& from_c) {
  static_assert(sizeof(Enum) == sizeof(int));
  int value = 0;
  std::memcpy(&value, &from_c, sizeof value);
  return value;
}

}  // namespace kiln::api
