#include "python/snapshot.h"

#include "python/tables.h"

#include <c10/util/flat_hash_map.h>
#include <pybind11/stl.h>

namespace jagged {
namespace {

namespace py = pybind11;

// In the order of Kind in _scope/state.py.
enum class Kind : uint8_t { Opaque, Module, Plain, Callable, Mirrored };

// A module may lead to a whole data set, as by way of its trainer. A function's closure may too.
constexpr int kMostDepth = 4;
constexpr Py_ssize_t kMostItems = 1024;

py::object attributes_of(PyObject* object) {
  PyObject* attributes =
      Py_TYPE(object)->tp_dictoffset != 0 ? PyObject_GenericGetDict(object, nullptr) : nullptr;
  PyErr_Clear();
  return py::reinterpret_steal<py::object>(attributes);
}

// Set once and never released. The dict maps a class to its Kind, and fills itself. The function
// gives a dict or list that stands for an object whose state is in no such table, or None.
py::handle kinds, mirror_of;

class Snapshot {
 public:
  // The modules that `function` leads to, and all that the `objects` hold, down to `depth`.
  Snapshot(const py::handle& function, const py::list& objects, int depth) {
    for (const py::handle& object : objects) {
      waiting_.push_back(
          {py::reinterpret_borrow<py::object>(object), nullptr, depth, Aim::Argument});
    }
    waiting_.insert(waiting_.begin(), {py::reinterpret_borrow<py::object>(function), nullptr,
                                       kMostDepth, Aim::Search});
    while (!waiting_.empty()) {
      const Step step = std::move(waiting_.back());
      waiting_.pop_back();
      visit(step);
    }
  }

  // Each table that has changed, with its earlier items and the module that holds it, or None.
  py::list changes() const {
    py::list found;
    for (const Table& table : tables_) {
      const bool is_dict = PyDict_Check(table.object.ptr());
      size_t next = table.first;
      bool is_same = size_of(table.object.ptr()) * (is_dict ? 2 : 1) == table.count;
      if (is_same && table.count > 0 && !table.is_large) {
        for_each_item(table.object.ptr(),
                      [&](PyObject* item) { is_same = is_same && items_[next++].ptr() == item; });
      }
      if (!is_same) {
        found.append(py::make_tuple(table.object, items_before(table),
                                    py::handle(table.module != nullptr ? table.module : Py_None)));
      }
    }
    return found;
  }

  bool holds(const py::handle& object) const {
    const auto found = seen_.find(object.ptr());
    return found != seen_.end() && found->second != Aim::Search;
  }

  std::vector<py::object> modules, mirrors;

 private:
  enum class Aim : uint8_t { Search, Attribute, Argument };
  struct Step {
    py::object object;
    PyObject* module;
    int depth; // how much further to go
    Aim aim;
  };
  struct Table {
    py::object object;
    PyObject* module;
    size_t first;
    Py_ssize_t count;
    bool is_large; // Only its size is kept, so only what is added to it shows.
  };

  std::vector<py::object> items_before(const Table& table) const {
    if (!table.is_large) {
      const auto first = items_.begin() + static_cast<ptrdiff_t>(table.first);
      return {first, first + table.count};
    }
    std::vector<py::object> items;
    for_each_item(table.object.ptr(), [&](PyObject* item) {
      if (std::ssize(items) < table.count) {
        items.push_back(py::reinterpret_borrow<py::object>(item));
      }
    });
    return items;
  }

  void follow(PyObject* object, const Step& from, int cost = 1) {
    // The tests for classes are bits of a type's flags, and turn most objects away.
    constexpr auto kAtoms = Py_TPFLAGS_LONG_SUBCLASS | Py_TPFLAGS_UNICODE_SUBCLASS |
                            Py_TPFLAGS_BYTES_SUBCLASS | Py_TPFLAGS_TYPE_SUBCLASS;
    if (object != nullptr && object != Py_None && (Py_TYPE(object)->tp_flags & kAtoms) == 0) {
      waiting_.push_back(
          {py::reinterpret_borrow<py::object>(object), from.module, from.depth - cost, from.aim});
    }
  }

  void visit_table(const Step& step, bool is_attributes = false) {
    PyObject* table = step.object.ptr();
    const Py_ssize_t size = size_of(table);
    const bool is_kept = step.aim != Aim::Search && !PyTuple_Check(table);
    const size_t first = items_.size();
    const bool is_followed = is_attributes || size <= kMostItems || step.aim == Aim::Argument;
    if (size > 0 && is_followed) {
      for_each_item(table, [&](PyObject* item) {
        if (is_kept) {
          items_.push_back(py::reinterpret_borrow<py::object>(item));
        }
        follow(item, step);
      });
    }
    if (is_kept && (is_followed || !PySet_Check(table))) {
      tables_.push_back(
          {step.object, step.module, first, size * (PyDict_Check(table) ? 2 : 1), !is_followed});
    }
  }

  void visit_attributes(const Step& step) {
    if (const py::object attributes = attributes_of(step.object.ptr())) {
      visit_table({attributes, step.module, step.depth, step.aim}, true);
    }
  }

  // Its closure, its defaults and the globals that it names. Library code that it calls is left
  // out.
  void visit_function(const Step& step) {
    PyObject* function = step.object.ptr();
    PyObject* globals = PyFunction_GET_GLOBALS(function);
    PyObject* closure = PyFunction_GET_CLOSURE(function);
    for (Py_ssize_t i = 0; closure != nullptr && i < PyTuple_GET_SIZE(closure); ++i) {
      follow(PyCell_GET(PyTuple_GET_ITEM(closure, i)), step, 0);
    }
    follow(PyFunction_GET_DEFAULTS(function), step, 0);
    follow(PyFunction_GET_KW_DEFAULTS(function), step, 0);
    std::vector<PyObject*> codes{PyFunction_GET_CODE(function)};
    for (size_t i = 0; i < codes.size(); ++i) {
      const auto* code = reinterpret_cast<PyCodeObject*>(codes[i]);
      for_each_item(code->co_consts, [&](PyObject* constant) {
        if (PyCode_Check(constant)) {
          codes.push_back(constant);
        }
      });
      for_each_item(code->co_names, [&](PyObject* name) {
        PyObject* value = PyDict_GetItem(globals, name);
        if (value != nullptr &&
            (!PyFunction_Check(value) || PyFunction_GET_GLOBALS(value) == globals)) {
          follow(value, step, 0);
        }
      });
    }
  }

  Kind kind_of(PyObject* object) {
    if (Py_TYPE(object) != last_type_) {
      last_kind_ = static_cast<Kind>(kinds[py::type::handle_of(object)].cast<int>());
      last_type_ = Py_TYPE(object);
    }
    return last_kind_;
  }

  // An object that was searched for modules is visited again if it turns out to be state.
  bool is_new(PyObject* object, Aim aim) {
    const auto [place, is_first] = seen_.emplace(object, aim);
    return is_first || (place->second == Aim::Search && aim != Aim::Search &&
                        std::exchange(place->second, aim) == Aim::Search);
  }

  void visit(const Step& step) {
    PyObject* object = step.object.ptr();
    if (PyDict_Check(object) || PyList_Check(object) || PyTuple_Check(object) ||
        Py_IS_TYPE(object, &PySet_Type)) {
      if (step.depth >= 0 && (size_of(object) == 0 || is_new(object, step.aim))) {
        visit_table(step);
      }
      return;
    }
    const bool is_search = step.aim != Aim::Attribute;
    const Step search{step.object, nullptr, std::min(step.depth, kMostDepth), Aim::Search};
    if (PyFunction_Check(object)) {
      if (is_search && is_new(object, Aim::Search)) {
        visit_function(search);
      }
    } else if (PyMethod_Check(object)) {
      for (PyObject* part : {PyMethod_GET_SELF(object), PyMethod_GET_FUNCTION(object)}) {
        follow(is_search ? part : nullptr, search, 0);
      }
    } else if (const Kind kind = kind_of(object); kind == Kind::Module) {
      if (is_new(object, Aim::Attribute)) {
        modules.push_back(step.object);
        visit_attributes({step.object, object, kMostDepth, Aim::Attribute});
      }
    } else if (kind == Kind::Mirrored && step.depth >= 0) {
      if (py::object mirror = is_new(object, step.aim) ? mirror_of(step.object) : py::none();
          !mirror.is_none()) {
        visit_table({mirrors.emplace_back(std::move(mirror)), step.module, step.depth, step.aim});
        visit_attributes(step);
      }
    } else if (kind == Kind::Callable && is_search && step.depth >= 0) {
      if (is_new(object, Aim::Search)) {
        for (const char* name : {"func", "args", "keywords"}) { // as of a functools.partial
          follow(py::getattr(object, name, py::none()).ptr(), search, 0);
        }
        visit_attributes(search);
      }
    } else if (kind == Kind::Plain && step.depth >= 0 && is_new(object, step.aim)) {
      visit_attributes(step);
    }
  }

  std::vector<Step> waiting_;
  std::vector<Table> tables_;
  std::vector<py::object> items_;
  ska::flat_hash_map<PyObject*, Aim> seen_;
  PyTypeObject* last_type_ = nullptr;
  Kind last_kind_ = Kind::Opaque;
};

} // namespace

void define_snapshot(py::module_& module) {
  module.def("attach_kinds", [](py::object table, py::object mirror) {
    kinds = table.release();
    mirror_of = mirror.release();
  });
  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init<py::handle, py::list, int>())
      .def("changes", &Snapshot::changes)
      .def("mirrors", [](const Snapshot& snapshot) { return snapshot.mirrors; })
      .def("holds", &Snapshot::holds)
      .def("modules", [](const Snapshot& snapshot) { return snapshot.modules; });
}

} // namespace jagged
