#pragma once

#include <fmt/format.h>
#include <kiln/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace kiln {

// Every failure. Its message names what is wrong and the remedy.
class Error : public std::runtime_error {
 public:
  Error(kiln_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] kiln_status status() const { return status_; }

 private:
  kiln_status status_;
};

template <typename... Args>
[[noreturn]] void fail(kiln_status status, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(status, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kiln
