// rtp_llm_mori._C. Every field of MoeConfig is bound from the option table.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpp/fake_balance.h"
#include "cpp/moe_config.h"

namespace py = pybind11;

namespace rtp_llm_mori {
namespace {

template <typename... Parts>
std::string Format(const char* pattern, const Parts&... parts) {
  return py::str(pattern).format(parts...);
}

const Option& FindOption(const std::string& name) {
  py::list names;
  for (const auto& option : Options()) {
    if (option.name == name) return option;
    names.append(option.name);
  }
  throw py::type_error(Format("MoeConfig has no field {!r}; it has {}", name, py::str(", ").attr("join")(names)));
}

Value ToValue(const Option& option, py::handle object) {
  return std::visit(
      [&](auto like) -> Value {
        using T = decltype(like);
        const auto refusal = [&] {
          const auto wanted = py::type::of(py::cast(like)).attr("__name__");
          return py::type_error(Format("{} is {!r}; it must be of type {}", option.name, object, wanted));
        };
        if constexpr (std::is_same_v<T, std::string>) {
          if (py::hasattr(object, "__fspath__")) return object.attr("__fspath__")().cast<T>();
        }
        // pybind11 would take None or 0.5 for a bool, and True for a size.
        if (py::isinstance<py::bool_>(object) != std::is_same_v<T, bool>) throw refusal();
        try {
          return object.cast<T>();
        } catch (const py::cast_error&) {
          throw refusal();
        }
      },
      option.Get(MoeConfig{}));
}

MoeConfig Replaced(MoeConfig config, const py::dict& fields) {
  for (const auto& [name, object] : fields) {
    const auto& option = FindOption(py::str(name));
    option.Set(config, ToValue(option, object));
  }
  config.Validate();
  return config;
}

MoeConfig FromEnvironment(const py::kwargs& fields) {
  auto config = Replaced({}, fields);
  ReadEnvironment(config, py::list(fields).cast<std::vector<std::string>>());
  return config;
}

py::dict ToDict(const MoeConfig& config) {
  py::dict fields;
  for (const auto& option : Options()) fields[py::str(option.name)] = option.Get(config);
  return fields;
}

// Sizes that were never given are left out, since 0 cannot be set.
py::dict GivenFields(const MoeConfig& config) {
  auto fields = ToDict(config);
  for (const auto& option : Options()) {
    if (option.Get(config) == Value(int64_t{0})) fields.attr("pop")(option.name);
  }
  return fields;
}

std::string Repr(const MoeConfig& config) {
  py::list parts;
  for (const auto& [name, value] : GivenFields(config)) parts.append(Format("{}={!r}", name, value));
  return Format("MoeConfig({})", py::str(", ").attr("join")(parts));
}

void BindConfig(py::module_& module) {
  py::class_<Option>(module, "Option", "One field of MoeConfig, as a command line shows it.")
      .def_readonly("name", &Option::name)
      .def_readonly("help", &Option::help)
      .def_property_readonly("env", &Option::EnvironmentVariable)
      .def_property_readonly("choices", [](const Option& option) { return option.rule.choices; })
      .def_property_readonly("default", [](const Option& option) { return option.Get(MoeConfig{}); })
      .def("parse", &Option::Parse, py::arg("text"), py::arg("source"));

  py::class_<MoeConfig> config(module, "MoeConfig", "A layer's shape and the options that choose how it runs.");
  config.def(py::init([](const py::kwargs& fields) { return Replaced({}, fields); }))
      .def_static("from_env", &FromEnvironment, "Keywords beat the environment, which beats the defaults.")
      .def_static("options", [] { return Options(); })
      .def("replace", [](const MoeConfig& self, const py::kwargs& fields) { return Replaced(self, fields); })
      .def("to_dict", &ToDict)
      .def("__repr__", &Repr)
      .def(
          "__eq__", [](const MoeConfig& a, const MoeConfig& b) { return ToDict(a).equal(ToDict(b)); },
          py::is_operator())
      .def(py::pickle(&GivenFields, [](const py::dict& fields) { return Replaced({}, fields); }));
  for (const auto& option : Options()) {
    config.def_property(
        option.name.c_str(), [&option](const MoeConfig& self) { return option.Get(self); },
        [&option](MoeConfig& self, py::handle value) {
          self = Replaced(self, py::dict(py::arg(option.name.c_str()) = value));
        },
        option.help.c_str());
  }
}

}  // namespace
}  // namespace rtp_llm_mori

PYBIND11_MODULE(_C, module) {
  rtp_llm_mori::BindConfig(module);
  module.def("fake_balance_period", &rtp_llm_mori::FakeBalancePeriod, py::arg("expert_num"), py::arg("dp_rank"),
             py::arg("dp_size"), py::arg("ep_size"));
}
