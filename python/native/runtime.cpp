#include "runtime.h"

#include <kiln/moe.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <string_view>

#include "errors.h"
#include "gil.h"

namespace nb = nanobind;

namespace kiln::python {
namespace {

// What a handler raises stays set, for `raise` to pass on.
int signal_raised(void* /*user*/) {
  const GilHeld gil;
  return static_cast<int>(PyErr_CheckSignals() != 0);
}

const char* text_or_null(const std::optional<std::string>& text) {
  return text ? text->c_str() : nullptr;
}

// Kiln has accepted the descriptor.
const Family& family_of(const std::string& descriptor) {
  const nb::object fields =
      nb::module_::import_("json").attr("loads")(nb::bytes(descriptor.c_str()));
  auto name = nb::cast<std::string>(fields["op"]);
  if (name == "kda") name = "delta_rule";
  for (const Family& family : families()) {
    if (family.name == name) return family;
  }
  raise(KILN_UNSUPPORTED, "the Python package cannot run \"" + name + "\"; reinstall it");
}

void* to_stream(nb::handle stream) {
  std::uintptr_t handle = 0;
  if (nb::hasattr(stream, "__cuda_stream__")) {
    handle = nb::cast<std::uintptr_t>(stream.attr("__cuda_stream__")()[1]);
  } else if (!nb::try_cast(stream, handle)) {
    throw nb::type_error("stream is neither a CUstream as an int, nor has it __cuda_stream__");
  }
  return reinterpret_cast<void*>(handle);
}

void* current_stream(const DLPackExchangeAPI* exchange, std::int32_t device) {
  void* stream = nullptr;
  if (exchange != nullptr && exchange->current_work_stream(kDLCUDA, device, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

std::size_t bytes_of_workspace(const DLTensor& tensor, std::int32_t device) {
  const bool flat = tensor.ndim == 1 &&
                    (tensor.strides == nullptr || tensor.strides[0] == 1 || tensor.shape[0] <= 1);
  if (!flat || tensor.device.device_type != kDLCUDA || tensor.device.device_id != device) {
    raise(KILN_INVALID_ARGUMENT,
          "workspace must be a contiguous vector on CUDA device " + std::to_string(device));
  }
  return static_cast<std::size_t>(tensor.shape[0]) * tensor.dtype.bits * tensor.dtype.lanes / 8;
}

}  // namespace

Runtime::Runtime(const std::optional<std::string>& cache, int policy, double tune_budget_s,
                 const std::optional<std::vector<std::string>>& cache_layers,
                 std::int64_t cache_max_bytes, const std::optional<std::string>& record,
                 bool dependent_launch) {
  std::vector<const char*> layers;
  if (cache_layers) {
    for (const std::string& layer : *cache_layers) layers.push_back(layer.c_str());
    layers.push_back(nullptr);
  }
  kiln_runtime_options options{};
  options.size = sizeof options;
  options.cache_path = text_or_null(cache);
  options.policy = static_cast<kiln_policy>(policy);
  options.disable_dependent_launch = dependent_launch ? 0 : 1;
  options.tune_budget_s = tune_budget_s;
  options.cache_layers = cache_layers ? layers.data() : nullptr;
  options.cache_max_bytes = cache_max_bytes;
  options.record_path = text_or_null(record);
  options.should_stop = signal_raised;
  check_without_gil([&] { return kiln_runtime_create(&options, &handle_); });
}

Runtime::~Runtime() {
  const GilReleased released;
  kiln_runtime_destroy(handle_);
}

Op::Op(const Runtime& runtime, const std::string& descriptor, std::int32_t device)
    : device_(device) {
  check_without_gil(
      [&] { return kiln_op_create(runtime.get(), descriptor.c_str(), device, &handle_); });
  family_ = &family_of(descriptor);
}

Op::~Op() { kiln_op_destroy(handle_); }

std::size_t Op::workspace_size(std::int64_t max_tokens, std::int64_t max_requests) const {
  const kiln_limits limits{sizeof limits, max_tokens, max_requests};
  std::size_t bytes = 0;
  check(kiln_op_workspace_size(handle_, &limits, &bytes));
  return bytes;
}

std::size_t Op::repack_size() const {
  std::size_t bytes = 0;
  check(kiln_repack_size(handle_, &bytes));
  return bytes;
}

void Op::run(const std::vector<Keyword>& keywords) const {
  nb::handle first = nb::none();
  nb::handle given_stream = nb::none();
  nb::handle given_workspace = nb::none();
  for (const auto& [name, value] : keywords) {
    if (name == family_->fields.front().name) first = value;
    if (name == "stream") given_stream = value;
    if (name == "workspace") given_workspace = value;
  }
  Tensors tensors;
  const DLPackExchangeAPI* exchange = tensors.exchange_of(first);
  // Before a framework is asked about a GPU, which it may lack.
  if (exchange != nullptr) tensors.device_of(first, family_->fields.front().name);
  void* const frameworks_stream = current_stream(exchange, device_);
  void* const stream = given_stream.is_none() ? frameworks_stream : to_stream(given_stream);

  tensors.set_stream(stream);
  Arguments arguments(*family_, tensors);
  for (const auto& [name, value] : keywords) {
    if (name != "stream" && name != "workspace") arguments.set(name, value);
  }

  const DLTensor* workspace = nullptr;
  std::size_t bytes = 0;
  if (!given_workspace.is_none()) {
    workspace = tensors.view(given_workspace, "workspace", Access::kWrite);
    bytes = bytes_of_workspace(*workspace, device_);
  } else if (exchange != nullptr && stream == frameworks_stream) {
    // A run without tokens may still have drafts to accept, or other ranks' pairs to place.
    const kiln_limits limits = arguments.limits();
    bytes = workspace_size(std::max<std::int64_t>(limits.max_tokens, 1), limits.max_requests);
    if (bytes > 0) workspace = tensors.allocate(*exchange, device_, bytes);
  }
  void* const address =
      workspace != nullptr ? static_cast<char*>(workspace->data) + workspace->byte_offset : nullptr;
  // A launch blocks while the stream's queue is full.
  check_without_gil([&] { return family_->run(handle_, arguments.get(), address, bytes, stream); });
}

}  // namespace kiln::python
