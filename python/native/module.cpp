// kiln._native. python/kiln/_native.pyi has its types.
#include <kiln/core.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <exception>
#include <vector>

#include "arguments.h"
#include "errors.h"
#include "gil.h"
#include "runtime.h"
#include "tensors.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kiln::python {
namespace {

void log_to_python(void* /*user*/, kiln_log_level level, const char* message) {
  const GilHeld gil;
  const nb::error_scope pending;
  try {
    constexpr int kLevelStep = 10;  // logging.DEBUG is 10, INFO 20, and so on
    nb::module_::import_("logging").attr("getLogger")("kiln").attr("log")(
        kLevelStep * (level + 1), "%s",
        nb::bytes(message).attr("decode")("utf-8", "backslashreplace"));
  } catch (nb::python_error& error) {
    // Ctrl-C may land inside logging, and must still stop the call.
    if (error.matches(PyExc_KeyboardInterrupt)) return PyErr_SetInterrupt();
    error.discard_as_unraisable("Kiln's log");
  }
}

void stop_logging() {
  const GilReleased released;
  kiln_set_log_callback(nullptr, nullptr, KILN_LOG_WARNING);
}

void check_supported(const std::string& descriptor, const std::optional<std::string>& arch) {
  check_without_gil(
      [&] { return kiln_op_supported(descriptor.c_str(), arch ? arch->c_str() : nullptr); });
}

std::int32_t device_of(nb::handle tensor, std::string_view name) {
  return Tensors().device_of(tensor, name);
}

nb::dict describe_fields() {
  constexpr std::array kKindNames = {"read", "written", "float", "int", "parts", "inputs"};
  nb::dict all;
  for (const Family& family : families()) {
    nb::dict fields;
    for (const Field& field : family.fields) {
      fields[nb::cast(field.name)] = kKindNames.at(static_cast<std::size_t>(field.kind));
    }
    all[nb::cast(family.name)] = fields;
  }
  return all;
}

std::vector<Keyword> keywords_of(PyObject* const* values, PyObject* names) {
  std::vector<Keyword> keywords(names != nullptr ? PyTuple_GET_SIZE(names) : 0);
  for (std::size_t i = 0; i < keywords.size(); ++i) {
    keywords[i] = {nb::cast<std::string_view>(nb::handle(PyTuple_GET_ITEM(names, i))), values[i]};
  }
  return keywords;
}

// Op.run, in CPython's own convention. nanobind would first gather the keywords in a dict, which
// takes longer than checking their tensors.
PyObject* run(PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  try {
    if (positional != 0) throw nb::type_error("run takes only keywords; name each argument");
    if (!nb::inst_ready(self)) throw nb::type_error("the operation was not created");
    nb::inst_ptr<Op>(self)->run(keywords_of(values, names));
    Py_RETURN_NONE;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::builtin_exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void define(nb::module_& module) {
  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::optional<std::string>&, int, double,
                    const std::optional<std::vector<std::string>>&, std::int64_t,
                    const std::optional<std::string>&, bool>(),
           "cache"_a.none(), "policy"_a, "tune_budget_s"_a, "cache_layers"_a.none(),
           "cache_max_bytes"_a, "record"_a.none(), "dependent_launch"_a);

  static std::array<PyMethodDef, 2> methods = {
      {{"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)),
        METH_FASTCALL | METH_KEYWORDS,
        "Enqueues the operation. The keywords are its C struct's fields."}}};
  const std::array<PyType_Slot, 2> slots = {{{Py_tp_methods, methods.data()}}};
  nb::class_<Op>(module, "Op", nb::type_slots(slots.data()))
      .def(nb::init<const Runtime&, const std::string&, std::int32_t>())
      .def_prop_ro("device", &Op::device)
      .def("workspace_size", &Op::workspace_size, "max_tokens"_a, "max_requests"_a = 0,
           "The bytes of workspace that serve every batch within the limits.")
      .def("repack_size", &Op::repack_size, "The packed bytes of one expert.");

  module.def("version", kiln_version);
  module.def("check_supported", check_supported, "descriptor"_a, "arch"_a.none());
  module.def("device_of", device_of, "tensor"_a.none(), "name"_a);
  module.def("signature", signature);
  module.attr("FIELDS") = describe_fields();

  // Operations that live in module globals are never freed, which is no leak.
  nb::set_leak_warnings(false);
  kiln_set_log_callback(log_to_python, nullptr, KILN_LOG_DEBUG);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(stop_logging));
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_native, module) { kiln::python::define(module); }
