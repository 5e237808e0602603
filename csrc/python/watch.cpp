#include "python/watch.h"

#include "ops/jagged/packed_weights.h"
#include "python/guarded.h"
#include "python/tables.h"

namespace jagged {
namespace {

namespace py = pybind11;

class Watch {
 public:
  // A dict, a list, a set, or a class for its attributes.
  void add_table(py::handle table) {
    if (PyType_Check(table.ptr())) {
      table = reinterpret_cast<PyTypeObject*>(table.ptr())->tp_dict;
    }
    if (table) {
      PyObject* const object = keep(table.ptr());
      tables_.push_back({object, size_of(object), std::ssize(items_), dict_version(object)});
      for_each_item(object, [&](PyObject* item) { items_.push_back(keep(item)); });
    }
  }

  // One entry of a dict, which may be missing. With None for a dict, the key is a cell.
  void add_entry(py::handle dict, py::handle key) {
    Entry& entry = entries_.emplace_back(keep(dict.ptr()), keep(key.ptr()));
    entry.value = keep(entry_now(entry));
  }

  void add_attribute(py::handle owner, const py::str& name) {
    attributes_.push_back({keep(owner.ptr()), keep(name.ptr()), keep(owner.attr(name).ptr())});
  }

  // Its form, and with `contents` its elements too.
  void add_tensor(const Tensor& x, bool contents) {
    tensors_.push_back({x, form_of(x), contents ? std::optional(content_stamp(x)) : std::nullopt});
  }

  bool holds() const {
    // A plan's weights have pushed all of this out of the caches. Misses cost less side by side.
    for (const Table& table : tables_) {
      __builtin_prefetch(table.object);
    }
    for (const Known& known : tensors_) {
      for (size_t at = 0; at < sizeof(c10::TensorImpl); at += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(known.tensor.unsafeGetTensorImpl()) + at);
      }
    }
    using std::ranges::all_of;
    return all_of(tables_, [&](const Table& table) { return is_same(table); }) &&
           all_of(entries_, [](const Entry& e) { return entry_now(e) == e.value; }) &&
           all_of(attributes_,
                  [](const Entry& e) { return py::getattr(e.owner, e.key).ptr() == e.value; }) &&
           all_of(tensors_, [](const Known& known) {
             return form_of(known.tensor) == known.form &&
                    (!known.stamp || *known.stamp == content_stamp(known.tensor));
           });
  }

  // It owns all that the other members point to. The model holds its watch, which makes a cycle,
  // so the garbage collector must see this list.
  py::list kept;

 private:
  using Form = c10::SmallVector<int64_t, 12>;

  struct Table {
    PyObject* object;
    Py_ssize_t size, first; // The second is its place among the items.
    uint64_t version;
  };
  struct Entry {
    PyObject *owner, *key, *value = nullptr;
  };
  struct Known {
    Tensor tensor;
    Form form;
    std::optional<uint64_t> stamp;
  };

  PyObject* keep(PyObject* object) {
    if (object != nullptr) {
      kept.append(py::handle(object));
    }
    return object;
  }

  static PyObject* entry_now(const Entry& entry) {
    return entry.owner == Py_None ? PyCell_GET(entry.key) : PyDict_GetItem(entry.owner, entry.key);
  }

  bool is_same(const Table& table) const {
    if (table.version != 0 && table.version == dict_version(table.object)) {
      return true;
    }
    auto item = items_.begin() + table.first;
    bool is_equal = size_of(table.object) == table.size;
    if (is_equal && table.size > 0) {
      for_each_item(table.object, [&](PyObject* now) { is_equal &= *item++ == now; });
    }
    return is_equal;
  }

  // torch.utils.swap_tensors refuses a tensor that C++ holds, so it cannot go unseen.
  static Form form_of(const Tensor& x) {
    Form form{static_cast<int64_t>(x.scalar_type()), static_cast<int64_t>(x.key_set().raw_repr()),
              x.storage_offset(), static_cast<int64_t>(x.requires_grad())};
    form.append(x.sizes().begin(), x.sizes().end());
    form.append(x.strides().begin(), x.strides().end());
    return form;
  }

  std::vector<Table> tables_;
  std::vector<PyObject*> items_;
  std::vector<Entry> entries_, attributes_;
  std::vector<Known> tensors_;
};

// The list can clear itself, so the watch needs only to be traversed.
void show_to_collector(PyHeapTypeObject* heap_type) {
  heap_type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  heap_type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (py::detail::is_holder_constructed(self)) {
      Py_VISIT(py::cast<Watch&>(py::handle(self)).kept.ptr());
    }
    return 0;
  };
}

} // namespace

void define_watch(py::module_& module) {
  py::class_<Watch>(module, "Watch", py::custom_type_setup(show_to_collector))
      .def(py::init())
      .def("add_table", &Watch::add_table)
      .def("add_entry", &Watch::add_entry)
      .def("add_attribute", &Watch::add_attribute)
      .def("add_tensor", &Watch::add_tensor)
      .def("holds", &Watch::holds);
}

} // namespace jagged
