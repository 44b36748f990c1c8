#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <limits>
#include <string>

#include "errors.h"

namespace nb = nanobind;

namespace kiln::python {
namespace {

const Field& find_field(const Family& family, std::string_view name) {
  for (const Field& field : family.fields) {
    if (field.name == name) return field;
  }
  std::string message =
      std::string(family.name) + " has no argument \"" + std::string(name) + "\"; it takes";
  for (const Field& field : family.fields) message.append(" ").append(field.name).append(",");
  throw nb::type_error(message.append(" workspace and stream").c_str());
}

template <typename T>
T cast_field(const Field& field, nb::handle value, const char* wanted) {
  T result{};
  if (nb::try_cast(value, result)) return result;
  throw nb::type_error(
      (std::string(field.name) + " is " + nb::repr(value).c_str() + "; pass " + wanted).c_str());
}

}  // namespace

Arguments::Arguments(const Family& family, Tensors& tensors) : family_(family), tensors_(tensors) {
  at<std::size_t>(0) = family.struct_bytes;
}

void Arguments::set(std::string_view name, nb::handle value) {
  const Field& field = find_field(family_, name);
  if (value.is_none()) return;
  switch (field.kind) {
    case Kind::kRead:
    case Kind::kWritten: {
      const DLTensor* tensor =
          tensors_.view(value, name, field.kind == Kind::kRead ? Access::kRead : Access::kWrite);
      at<const DLTensor*>(field.offset) = tensor;
      if (&field == family_.fields.data()) first_ = tensor;
      if (name == "q_starts") q_starts_ = tensor;
      break;
    }
    case Kind::kFloat:
      at<float>(field.offset) = static_cast<float>(cast_field<double>(field, value, "a number"));
      break;
    case Kind::kInt:
      at<std::int32_t>(field.offset) = cast_field<std::int32_t>(field, value, "an int under 2^31");
      break;
    case Kind::kParts:
      set_parts(field, value);
      break;
    case Kind::kInputs:
      set_inputs(value);
      break;
  }
}

void Arguments::set_parts(const Field& field, nb::handle value) {
  std::vector<const DLTensor*>& parts = part_lists_.emplace_back();
  for (const nb::handle part : snapshots_.emplace_back(nb::tuple(value))) {
    parts.push_back(tensors_.view(part, field.name));
  }
  if (parts.size() != part_lists_.front().size()) {
    raise(KILN_INVALID_ARGUMENT, "part_outs and part_lses differ in length; give each part both");
  }
  at<const DLTensor* const*>(field.offset) = parts.data();
  at<kiln_merge_args>(0).parts = static_cast<std::int32_t>(parts.size());
}

void Arguments::set_inputs(nb::handle value) {
  if (!nb::hasattr(value, "items")) {
    throw nb::type_error("inputs is not a mapping; pass a dict from each name to its value");
  }
  for (const nb::handle item : snapshots_.emplace_back(nb::tuple(value.attr("items")()))) {
    const char* name = nb::cast<const char*>(item[0]);
    inputs_.push_back({name, tensors_.view(item[1], name)});
  }
  at<kiln_attention_args>(0).inputs = inputs_.data();
  at<kiln_attention_args>(0).input_count = inputs_.size();
}

kiln_limits Arguments::limits() const {
  kiln_limits limits{sizeof limits, 0, 0};
  if (first_ == nullptr || first_->ndim <= family_.axes_per_token) return limits;
  double tokens = 1;
  for (int axis = 0; axis < first_->ndim - family_.axes_per_token; ++axis) {
    tokens *= static_cast<double>(first_->shape[axis]);
  }
  if (tokens > std::numeric_limits<std::int32_t>::max()) return limits;
  limits.max_tokens = static_cast<std::int64_t>(tokens);
  if (q_starts_ != nullptr && q_starts_->ndim == 1) {
    limits.max_requests = std::max<std::int64_t>(q_starts_->shape[0] - 1, 0);
  }
  return limits;
}

}  // namespace kiln::python
