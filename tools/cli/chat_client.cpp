#include "chat_client.h"

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "http.h"
#include "inspect/text.h"
#include "support/error.h"
#include "support/log.h"
#include "support/parse_json.h"

namespace kiln::cli {
namespace {

constexpr const char* kKeyVariable = "KILN_SEARCH_API_KEY";
constexpr int kMostTries = 4;

// A shorter one is a placeholder, whose letters a reply may hold by chance.
constexpr std::size_t kShortestSecret = 12;

std::string completions_url(const std::string& base) {
  if (!base.starts_with("http://") && !base.starts_with("https://")) {
    fail(KILN_INVALID_ARGUMENT, "--endpoint must start with http:// or https://");
  }
  const std::size_t query = std::min(base.find('?'), base.size());
  std::string path = base.substr(0, base.find_last_not_of('/', query - 1) + 1);
  if (!path.ends_with("/chat/completions")) path += "/chat/completions";
  return path + base.substr(query);
}

class ChatClient {
 public:
  explicit ChatClient(const Endpoint& endpoint)
      : endpoint_(endpoint), url_(completions_url(endpoint.url)), key_(endpoint.key) {
    if (std::ranges::any_of(key_, [](char c) { return c <= ' ' || c > '~'; })) {
      fail(KILN_INVALID_ARGUMENT,
           "{} holds a space, a line end or other than ASCII; set it to the key alone",
           kKeyVariable);
    }
  }

  std::string operator()(const std::vector<search::Message>& messages, const Json& schema) const {
    Json request = {{"model", endpoint_.model},
                    {"response_format",
                     {{"type", "json_schema"},
                      {"json_schema", {{"name", "reply"}, {"strict", true}, {"schema", schema}}}}}};
    request.merge_patch(endpoint_.options);
    request["messages"] = Json::array();
    for (const auto& [role, content] : messages) {
      request["messages"].push_back({{"role", role}, {"content", content}});
    }
    return content_of(post(request.dump(-1, ' ', false, Json::error_handler_t::replace)));
  }

 private:
  // A server may quote the request's headers.
  [[nodiscard]] std::string without_key(std::string text) const {
    const std::string_view stand_in = "[key]";
    for (std::size_t at = 0; !key_.empty() && (at = text.find(key_, at)) != std::string::npos;
         at += stand_in.size()) {
      text.replace(at, key_.size(), stand_in);
    }
    return text;
  }

  // JSON is written anew, since it may have escaped the key's characters.
  [[nodiscard]] std::string excerpt(const std::string& body) const {
    std::string text = body;
    try {
      text = parse_json(body, "the answer").dump();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is shown as it came
    }
    return inspect::printable(without_key(text).substr(0, 400));
  }

  [[nodiscard]] std::string post(const std::string& body) const {
    std::vector<std::string> headers = {"Content-Type: application/json"};
    if (!key_.empty()) headers.push_back("Authorization: Bearer " + key_);
    for (int tries = 1;; ++tries) {
      const HttpResponse response = http_post(url_, headers, body, endpoint_.time_limit);
      if (response.status == 200) return response.body;
      const bool is_busy = response.status == 429 || response.status >= 500;
      if (!is_busy || tries == kMostTries) {
        const bool is_denied = response.status == 401 || response.status == 403;
        fail(KILN_INTERNAL_ERROR, "the endpoint answered with status {}: {}\nCheck {}",
             response.status, excerpt(response.body),
             is_denied ? kKeyVariable : "--endpoint, --model and --model-options");
      }
      const std::chrono::seconds wait(response.retry_after_s > 0
                                          ? std::min(response.retry_after_s, 60L)
                                          : 1L << (2 * (tries - 1)));
      log_warning("the endpoint answered with status {}; asking again in {} s", response.status,
                  wait.count());
      std::this_thread::sleep_for(wait);
    }
  }

  [[nodiscard]] std::string content_of(const std::string& body) const {
    try {
      const Json answer = parse_json(body, "the answer");
      const Json& content = answer.at("choices").at(0).at("message").at("content");
      // A model that spends its tokens on reasoning leaves none.
      if (content.is_null()) return "";
      return key_.size() < kShortestSecret ? content.get<std::string>() : without_key(content);
    } catch (const std::exception&) {
      fail(KILN_INTERNAL_ERROR, "the endpoint's answer is no chat completion: {}\nCheck --endpoint",
           excerpt(body));
    }
  }

  Endpoint endpoint_;
  std::string url_;
  std::string key_;
};

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe): no thread has started.
std::string take_api_key() {
  const char* value = std::getenv(kKeyVariable);
  std::string key = value != nullptr ? value : "";
  unsetenv(kKeyVariable);
  return key;
}
// NOLINTEND(concurrency-mt-unsafe)

search::Chat connect_chat(const Endpoint& endpoint) { return ChatClient(endpoint); }

}  // namespace kiln::cli
