#include "http.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <algorithm>
#include <memory>

#include "support/error.h"
#include "support/parse_json.h"

namespace kiln::cli {
namespace {

void* curl_symbol(const char* name) {
  static void* const library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) {
    fail(KILN_INTERNAL_ERROR, "--endpoint needs libcurl.so.4; install it (Debian's libcurl4)");
  }
  return symbol;
}

#define KILN_CURL(name) reinterpret_cast<decltype(&(name))>(curl_symbol(#name))

std::size_t append(char* bytes, std::size_t /*size*/, std::size_t count, void* text) {
  auto& body = *static_cast<std::string*>(text);
  if (body.size() + count > kMaxJsonBytes) return 0;
  body.append(bytes, count);
  return count;
}

}  // namespace

HttpResponse http_post(const std::string& url, std::span<const std::string> headers,
                       const std::string& body, Seconds limit) {
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> list(nullptr, KILN_CURL(curl_slist_free_all));
  for (const std::string& header : headers) {
    list.reset(KILN_CURL(curl_slist_append)(list.release(), header.c_str()));
  }
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(KILN_CURL(curl_easy_init)(),
                                                    KILN_CURL(curl_easy_cleanup));
  HttpResponse response;
  const auto set = KILN_CURL(curl_easy_setopt);
  set(curl.get(), CURLOPT_URL, url.c_str());
  set(curl.get(), CURLOPT_HTTPHEADER, list.get());
  set(curl.get(), CURLOPT_POSTFIELDS, body.c_str());
  set(curl.get(), CURLOPT_TIMEOUT_MS,
      static_cast<long>(std::clamp(1000 * limit.count(), 1.0, 1e9)));
  set(curl.get(), CURLOPT_NOSIGNAL, 1L);
  set(curl.get(), CURLOPT_WRITEFUNCTION, &append);
  set(curl.get(), CURLOPT_WRITEDATA, &response.body);
  if (const CURLcode code = KILN_CURL(curl_easy_perform)(curl.get()); code != CURLE_OK) {
    fail(KILN_INTERNAL_ERROR, "no answer from the endpoint: {}. {}",
         KILN_CURL(curl_easy_strerror)(code),
         code == CURLE_OPERATION_TIMEDOUT ? "Raise --model-time-limit" : "Check --endpoint");
  }
  const auto get = KILN_CURL(curl_easy_getinfo);
  get(curl.get(), CURLINFO_RESPONSE_CODE, &response.status);
  get(curl.get(), CURLINFO_RETRY_AFTER, &response.retry_after_s);
  return response;
}

}  // namespace kiln::cli
