// The C API's handles.
#pragma once

#include <kiln/core.h>
#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arguments.h"

namespace kiln::python {

class Runtime {
 public:
  Runtime(const std::optional<std::string>& cache, int policy, double tune_budget_s,
          const std::optional<std::vector<std::string>>& cache_layers, std::int64_t cache_max_bytes,
          const std::optional<std::string>& record, bool dependent_launch);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  [[nodiscard]] kiln_runtime* get() const { return handle_; }

 private:
  kiln_runtime* handle_ = nullptr;
};

struct Keyword {
  std::string_view name;
  nanobind::handle value;
};

class Op {
 public:
  Op(const Runtime& runtime, const std::string& descriptor, std::int32_t device);
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  ~Op();

  [[nodiscard]] std::size_t workspace_size(std::int64_t max_tokens,
                                           std::int64_t max_requests) const;
  [[nodiscard]] std::size_t repack_size() const;
  void run(const std::vector<Keyword>& keywords) const;

  [[nodiscard]] std::int32_t device() const { return device_; }

 private:
  kiln_op* handle_ = nullptr;
  const Family* family_ = nullptr;
  std::int32_t device_;
};

}  // namespace kiln::python
