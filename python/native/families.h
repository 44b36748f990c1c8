// Each family's keywords, and where they lie in its struct of the C API.
#pragma once

#include <kiln/core.h>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace kiln::python {

constexpr std::size_t kMaxStructBytes = 512;

enum class Kind : std::uint8_t { kRead, kWritten, kFloat, kInt, kParts, kInputs };

struct Field {
  std::string_view name;
  Kind kind;
  std::size_t offset;
};

struct Family {
  std::string_view name;
  std::size_t struct_bytes;
  kiln_status (*run)(const kiln_op*, const void* args, void* workspace, std::size_t workspace_bytes,
                     void* stream);
  // The first is a required tensor. It sets the device and the framework, and counts the tokens.
  std::vector<Field> fields;
  int axes_per_token;  // of that tensor
};

const std::vector<Family>& families();

}  // namespace kiln::python
