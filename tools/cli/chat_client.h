// The project's only HTTP client. It belongs to the executable, and never to libkiln.so.
#pragma once

#include <string>

#include "search/model_proposer.h"
#include "tuner/channel.h"

namespace kiln::cli {

struct Endpoint {
  std::string url;  // of an OpenAI-compatible API, up to but not including /chat/completions
  std::string model;
  std::string key;                // may be empty
  Json options = Json::object();  // merged into each request; null removes a field
  Seconds time_limit{600};
};

// Takes $KILN_SEARCH_API_KEY out of the environment, so that no child process has it. Call it
// before any thread starts.
std::string take_api_key();

// Neither a reply nor an error holds the key or the URL.
search::Chat connect_chat(const Endpoint& endpoint);

}  // namespace kiln::cli
