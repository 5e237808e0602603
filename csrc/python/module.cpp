// torch_jagged._C: gives jagged tensors their Python class, and that class their parts.
#include "core/layout/ragged_size.h"
#include "core/tensor/construct.h"
#include "core/tensor/marks.h"
#include "core/tensor/wrapping.h"
#include "core/tracing/front_end.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/following.h"
#include "ops/aten/engine/registry.h"
#include "ops/aten/engine/undecided.h"
#include "ops/aten/scope/run.h"
#include "python/guarded.h"
#include "python/legacy_methods.h"
#include "python/numbers.h"
#include "python/plan.h"
#include "python/scope.h"
#include "python/size_arguments.h"
#include "python/snapshot.h"
#include "python/subscripts.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace jagged {
namespace {

namespace py = pybind11;

// Set once and never released: tensors can outlive the module.
py::handle tensor_class, tracing, warn;

void adopt(const at::TensorBase& tensor) {
  // This runs for every op, and pybind's own guard costs more.
  const PyGILState_STATE state = PyGILState_Ensure();
  const auto release = c10::make_scope_exit([state] { PyGILState_Release(state); });
  // The tensor keeps its Python object alive from here on.
  PyObject* object = THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(tensor_class.ptr()));
  if (object == nullptr) {
    throw py::error_already_set();
  }
  Py_DECREF(object);
}

std::optional<std::pair<SymInt, int64_t>> traced_size(const Tensor& source) {
  const py::gil_scoped_acquire gil;
  return tracing.attr("traced_size")(source).cast<std::optional<std::pair<SymInt, int64_t>>>();
}

std::optional<SymInt> traced_count(const Tensor& count) {
  const py::gil_scoped_acquire gil;
  return tracing.attr("traced_count")(count).cast<std::optional<SymInt>>();
}

SymInt traced_stride(const SymInt& size, const SymInt& stride) {
  const py::gil_scoped_acquire gil;
  return tracing.attr("traced_stride")(size, stride).cast<SymInt>();
}

void warn_of_fallback(const std::string& message) {
  const py::gil_scoped_acquire gil;
  warn(message);
}

void unlocked(c10::function_ref<void()> work) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) {
    released.emplace();
  }
  work();
}

void meet_marked_tensor() {
  unmark_for_legacy_methods([](const Tensor& x) {
    bring_up_to_date(x);
    tracing.attr("meet_marked_input")();
  });
}

constexpr FrontEnd kFrontEnd{adopt,         traced_size,      traced_count,
                             traced_stride, warn_of_fallback, meet_marked_tensor,
                             unlocked};

void attach(py::object cls, py::module_ tracing_module, py::object warn_function) {
  warn = warn_function.release();
  tensor_class = cls.release();
  tracing = tracing_module.release();
  front_end = &kFrontEnd;
}

void detach() {
  front_end = nullptr;
}

bool is_left_over(const Tensor& x) {
  return impl_of(x).is_left_over();
}

// What an op would read for x. Python gets at a tensor's elements through this alone.
Tensor as_read(const Tensor& x) {
  bring_up_to_date(x);
  return current(x);
}

// A tracer asks for these only to see their sizes.
Tensor stored_values(const Tensor& x) {
  const Tensor now = is_jagged(x) && is_opaque(impl_of(x).values()) ? current(x) : as_read(x);
  return is_jagged(now) ? impl_of(now).values() : now.detach();
}

std::vector<Tensor> structure_tensors(const Tensor& x) {
  return structure_of(current(x)).tensors();
}

// See Form. The batch's place is its code.
py::tuple form_of(const Tensor& x) {
  const Form form = structure_of(current(x)).form();
  return py::make_tuple(py::tuple(py::cast(std::vector(form.dims.begin(), form.dims.end()))),
                        form.depth, form.batch.code());
}

BatchPosition position_from(int64_t code) {
  const std::optional<BatchPosition> position = BatchPosition::from_code(code);
  TORCH_CHECK(position, "the place of the batch dim must be -1 or more, but got ", code);
  return *position;
}

// For each shown dim, the stored one.
std::vector<int64_t> stored_dims(int64_t batch, int64_t rank) {
  const BatchPosition position = position_from(batch);
  std::vector<int64_t> dims(rank);
  std::ranges::generate(dims, [&, d = 0]() mutable { return position.stored_dim(d++); });
  return dims;
}

Tensor host_lengths(const Tensor& x) {
  const Structure structure = structure_of(current(x));
  return (structure.has_levels() ? structure.first().lengths : structure.raggedness)
      ->facts()
      .lengths.clone();
}

using GivenForm = std::tuple<std::vector<int64_t>, int64_t, int64_t>;

Form form_from(const GivenForm& given) {
  const auto& [dims, depth, batch] = given;
  return {Dims(dims.begin(), dims.end()), depth, position_from(batch)};
}

Tensor rebuild(const Tensor& values, const std::vector<Tensor>& tensors, const GivenForm& form) {
  return from_parts(values, tensors, form_from(form));
}

// A view of `values`, with vectors that a compiled graph made or was given. They are not checked.
Tensor assemble(const Tensor& values, const std::vector<Tensor>& tensors, const GivenForm& given) {
  const Form form = form_from(given);
  return wrap_view(
      {values, Structure::from(form, tensors, values.sym_size(form.dims[form.depth] - 1))});
}

Tensor values_view(const Tensor& x) {
  return unwrap_view(as_read(x)).values;
}

bool is_undecided(const Tensor& x) {
  return is_in_doubt(current(x));
}

bool is_copy(const Tensor& x) {
  return origin_of(current(x)) != nullptr;
}

// Whether it is a copy that stands for a view of the other tensor's memory.
bool is_copy_of(const Tensor& x, const Tensor& other) {
  const Tensor original = original_of(x);
  return original.defined() && shares_memory(original, other);
}

// Whether its meaning in later ops depends on marks that a compiled graph would not see.
bool needs_marks(const Tensor& x) {
  const Marks* marks = marks_of(x);
  return marks != nullptr && (marks->flattened || marks->is_scaled);
}

// The dim of a flattened batch, whether that is certain, and whether the tensor is scaled.
std::tuple<std::optional<int64_t>, bool, bool> describe_marks(const Tensor& x) {
  const Marks marks = marks_of(x) != nullptr ? *marks_of(x) : Marks();
  if (!marks.flattened || marks.flattened->is_partial) {
    return {std::nullopt, false, marks.is_scaled};
  }
  return {marks.flattened->dim,
          marks.flattened->is_exact && known_equal(marks.flattened->repeats, 1), marks.is_scaled};
}

Tensor flattened_offsets(const Tensor& x) {
  const Marks* marks = marks_of(x);
  TORCH_CHECK_NOT_IMPLEMENTED(marks != nullptr && marks->flattened,
                              "a flattened batch has lost its lengths");
  return marks->flattened.value().rows->offsets();
}

void mark_as_flattened(const Tensor& x, const Tensor& offsets, int64_t dim, bool is_exact) {
  const RaggednessPtr rows = Raggedness::from_offsets(offsets);
  if (!offsets.is_cpu() || rows->opaque() || rows->facts().shortest != rows->facts().longest) {
    set_marks(x, {origin_of(x), Flattened{rows, dim, 1, is_exact}});
  }
}

void mark_as_scaled(const Tensor& x) {
  Marks marks = marks_of(x) != nullptr ? *marks_of(x) : Marks();
  marks.is_scaled = true;
  set_marks(x, std::move(marks));
}

Tensor fix_copy(const Tensor& x, const OptionalTensor& original) {
  constexpr const char* kMaker = "a compiled function";
  return original ? unless_changed(x, *original, kMaker) : read_only(x, kMaker);
}

// It may be dropped on a thread that does not hold Python's lock.
template <class Object>
std::shared_ptr<Object> shared(Object object) {
  return {new Object(std::move(object)), [](Object* own) {
            const py::gil_scoped_acquire gil;
            delete own;
          }};
}

// x is make(dense), where dense code would get a view. A scope watches such copies by itself.
Tensor follow_dense(const Tensor& x, const Tensor& dense, const py::function& make) {
  if (Scope::current() == nullptr) {
    follow(x, dense, [own = shared(make)](const Tensor& whole) {
      const py::gil_scoped_acquire gil;
      return (*own)(whole).cast<Tensor>();
    });
  }
  return x;
}

Tensor mark_as_slice(const Tensor& x, const Tensor& dense, const py::function& make) {
  if (const Scope* scope = Scope::current()) {
    static_cast<Run*>(scope->watcher.load())->stand_for_view(x, dense);
  }
  return follow_dense(read_only(x, "slicing a dense tensor by a ragged size"), dense, make);
}

Tensor with_batch_first(const Tensor& x) {
  return batch_first(as_read(x));
}

Tensor with_batch_hidden(const Tensor& x) {
  return with_batch_at(x, BatchPosition::hidden());
}

Tensor join(const std::string& op, const std::vector<Tensor>& sequences,
            const std::vector<int64_t>& ragged_dims) {
  return join_sequences(op, sequences, ragged_dims);
}

// Keeps a traced size's raggedness alive from Python.
struct Holder {
  RaggednessPtr raggedness;
};

Holder hold(const SymInt& size) {
  return {holder_of(size)};
}

// The same tensor with the sides of its box stored in this order.
Tensor in_order(const Tensor& x, const std::vector<int64_t>& dims) {
  return wrap(unwrap(x).in_order(dims));
}

// x[index]. A rule's error comes back as the C++ exception that it was, which the engine may act
// on.
Tensor indexed(const Tensor& x, const py::object& index) {
  try {
    return py::cast(x)[index].cast<Tensor>();
  } catch (const py::error_already_set& error) {
    const auto is = [&](PyObject* type) { return error.type().ptr() == type; };
    const std::string message = py::str(error.value());
    TORCH_CHECK_INDEX(!is(PyExc_IndexError), message);
    TORCH_CHECK_NOT_IMPLEMENTED(!is(PyExc_NotImplementedError), message);
    TORCH_CHECK(!is(PyExc_RuntimeError), message);
    throw;
  }
}

bool comes_from_scope(const Tensor& x) {
  const Tensor root = original_of(x).defined() ? original_of(x) : x;
  const Tensor base = base_of(root);
  return is_jagged(base) && impl_of(base).scope();
}

// The dim and the number, if the index is one number among full slices.
std::optional<std::pair<int64_t, int64_t>> lone_position(const py::tuple& index) {
  std::optional<std::pair<int64_t, int64_t>> found;
  for (size_t i = 0; i < index.size(); ++i) {
    const py::object part = index[i];
    if (!found && PyLong_CheckExact(part.ptr())) {
      found = {i, PyNumber_AsSsize_t(part.ptr(), nullptr)}; // clamped
    } else if (!PySlice_Check(part.ptr()) || !part.attr("start").is_none() ||
               !part.attr("stop").is_none() || !part.attr("step").is_none()) {
      return std::nullopt;
    }
  }
  return found;
}

// x[index] = value. It may run again later, so the tensors in the index become arguments of their
// own.
void assign_at(const Tensor& x, const py::object& given_index, const Tensor& value) {
  const bool is_tuple = py::isinstance<py::tuple>(given_index);
  const py::tuple index =
      is_tuple ? py::tuple(given_index) : py::tuple(py::make_tuple(given_index));
  torch::jit::Stack arguments{x, value};
  const std::shared_ptr<py::list> others = shared(py::list(index));
  for (size_t i = 0; i < index.size(); ++i) {
    const bool is_tensor = THPVariable_Check(index[i].ptr());
    arguments.push_back(is_tensor ? IValue(index[i].cast<Tensor>()) : IValue());
    (*others)[i] = is_tensor ? py::none() : py::object(index[i]);
  }
  const auto position = std::ssize(index) <= x.dim() ? lone_position(index) : std::nullopt;
  const Computation compute = [=](const torch::jit::Stack& given) {
    if (position && assign_position(given[0].toTensor(), position->first, position->second,
                                    given[1].toTensor())) {
      return Results();
    }
    const Selector select = [&](const Tensor& source) {
      const py::gil_scoped_acquire gil;
      const py::tuple parts(others->size());
      for (size_t i = 0; i < parts.size(); ++i) {
        parts[i] =
            given[i + 2].isTensor() ? py::cast(given[i + 2].toTensor()) : py::object((*others)[i]);
      }
      return indexed(source, is_tuple ? py::object(parts) : py::object(parts[0]));
    };
    assign(given[0].toTensor(), select, given[1].toTensor());
    return Results();
  };
  if (Run* run = Run::watching()) {
    run->write(std::move(arguments), [&](torch::jit::Stack given) {
      with_either_reading(std::move(given), {.written = 1}, compute);
    });
    return;
  }
  for (IValue& argument : arguments) {
    replace_tensors(argument, as_read);
  }
  // x may be a view of a tensor from a scope, whose history must see that tensor as the scope did.
  std::optional<InRule> in_rule;
  if (comes_from_scope(x)) {
    in_rule.emplace();
  }
  with_either_reading(std::move(arguments), {.written = 1}, compute);
}

std::vector<std::tuple<std::string, std::string, std::string>> coverage_rows() {
  std::vector<std::tuple<std::string, std::string, std::string>> rows;
  for (const auto& [op, entry] : rule_entries()) {
    rows.emplace_back(c10::toString(op.operator_name()), entry.family, entry.rule->method);
  }
  return rows;
}

} // namespace
} // namespace jagged

PYBIND11_MODULE(_C, m) {
  using namespace jagged;
  define_numbers(m);
  define_plan(m);
  define_scope(m);
  define_snapshot(m);
  m.def("attach", attach);
  m.def("detach", detach);
  m.def("is_left_over", is_left_over);
  define(m, "current", as_read);
  define(m, "stored_values", stored_values);
  define(m, "structure_tensors", structure_tensors);
  define(m, "form_of", form_of);
  define(m, "stored_dims", stored_dims);
  define(m, "assemble", assemble);
  define(m, "values_view", values_view);
  define(m, "is_undecided", is_undecided);
  define(m, "is_copy", is_copy);
  define(m, "is_copy_of", is_copy_of);
  define(m, "needs_marks", needs_marks);
  define(m, "describe_marks", describe_marks);
  define(m, "flattened_offsets", flattened_offsets);
  define(m, "mark_as_flattened", mark_as_flattened);
  define(m, "mark_as_scaled", mark_as_scaled);
  define(m, "fix_copy", fix_copy);
  define(m, "follow", follow_dense);
  define(m, "mark_as_slice", mark_as_slice);
  define(m, "with_batch_first", with_batch_first);
  define(m, "with_batch_hidden", with_batch_hidden);
  define(m, "join", join);
  const py::class_<Holder> holder(m, "Holder");
  define(m, "hold", hold);
  define(m, "host_lengths", host_lengths);
  define(m, "rebuild", rebuild);
  define(m, "from_start", from_start);
  define(m, "in_order", in_order);
  define(m, "with_wrapped_values", [](const Tensor& x, const OnValues& change) {
    return with_wrapped_values(as_read(x), change);
  });
  define(m, "with_dim_mapped", [](const Tensor& x, int64_t dim, const OnDim& map) {
    return with_dim_mapped(as_read(x), dim, map);
  });
  define(m, "with_dim_unmapped", with_dim_unmapped);
  m.def("serve_transforms", [](bool serves) { serves_transforms = serves; });
  m.def("assign", torch::wrap_pybind_function(assign_at));
  m.def("catch_ragged_arguments", catch_ragged_arguments);
  m.def("catch_ragged_slices", catch_ragged_slices);
  m.def("coverage", coverage_rows);
  m.attr("most_ragged_dims") = kMostRaggedDims;
  m.attr("rule_key") = c10::toString(kRuleKey);
}
