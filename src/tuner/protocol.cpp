#include "tuner/protocol.h"

#include <limits>

namespace kiln {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

}  // namespace

std::string to_line(const Json& message) {
  return message.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string to_hex(std::string_view bytes) {
  std::string hex;
  hex.reserve(2 * bytes.size());
  for (const unsigned char byte : bytes) {
    hex += kHexDigits[byte / 16];
    hex += kHexDigits[byte % 16];
  }
  return hex;
}

std::string from_hex(std::string_view hex) {
  std::string bytes(hex.size() / 2, '\0');
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] =
        static_cast<char>(16 * kHexDigits.find(hex[2 * i]) + kHexDigits.find(hex[2 * i + 1]));
  }
  return bytes;
}

Json encode_result(const TrialResult& result) {
  return {{"outcome", result.outcome},
          {"us", result.us},
          {"worst_row_error", result.worst_row_error},
          {"detail", result.detail}};
}

TrialResult decode_result(const Json& message) {
  // JSON writes infinity and NaN as null.
  const Json& error = message.at("worst_row_error");
  return {.outcome = message.at("outcome"),
          .us = message.at("us"),
          .worst_row_error =
              error.is_null() ? std::numeric_limits<double>::infinity() : error.get<double>(),
          .detail = message.at("detail"),
          .idle_kernels = message.value("idle_kernels", std::vector<std::string>())};
}

}  // namespace kiln
