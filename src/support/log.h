#pragma once

#include <fmt/format.h>
#include <kiln/core.h>

#include <string_view>
#include <utility>

namespace kiln {

// As kiln_set_log_callback.
void set_log_callback(kiln_log_callback callback, void* user, kiln_log_level min_level);

void log_message(kiln_log_level level, std::string_view message);

template <typename... Args>
void log_debug(fmt::format_string<Args...> format, Args&&... args) {
  log_message(KILN_LOG_DEBUG, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void log_info(fmt::format_string<Args...> format, Args&&... args) {
  log_message(KILN_LOG_INFO, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void log_warning(fmt::format_string<Args...> format, Args&&... args) {
  log_message(KILN_LOG_WARNING, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kiln
