#pragma once

#include <span>
#include <string>

#include "tuner/channel.h"

namespace kiln::cli {

struct HttpResponse {
  long status = 0;
  long retry_after_s = 0;
  std::string body;
};

// Follows no redirect. Throws, without quoting the URL, if no answer comes. It opens libcurl on
// first use, so that no other command needs it.
HttpResponse http_post(const std::string& url, std::span<const std::string> headers,
                       const std::string& body, Seconds limit);

}  // namespace kiln::cli
