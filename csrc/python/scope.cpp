#include "python/scope.h"

#include "core/layout/host_vector.h"
#include "core/tensor/marks.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/write.h"
#include "ops/aten/scope/hidden.h"
#include "ops/aten/scope/run.h"
#include "python/guarded.h"

#include <ATen/SavedTensorHooks.h>
#include <pybind11/functional.h>
#include <torch/csrc/PyInterpreter.h>

namespace jagged {
namespace {

namespace py = pybind11;

// Set once and never released: a backward pass can outlive the module.
py::handle interrupted, on_history, on_saving_hooks, resuming_hook_class;

class PythonRun final : public Run {
 public:
  using Run::Run;

  [[noreturn]] void interrupt(const Interruption& why) override {
    const py::gil_scoped_acquire gil;
    PyErr_SetString(interrupted.ptr(), why.cause.c_str());
    throw py::error_already_set();
  }

  // The code's own tensor, or a dense one that all sequences share, with the batch shown. If the
  // code made it and nothing else is to hold it, the result need not be a view.
  Tensor result(const Tensor& given, bool is_only_holder) {
    const Enter own_work(&scope(), true);
    const std::optional<int64_t> place = scope().place_of_batch(given);
    if (is_only_holder && is_jagged(given) && was_made(given) && !impl_of(given).origin() &&
        !position_of(given).is_uniform()) {
      return wrap(with_real_batch(unwrap(given), place));
    }
    const Tensor shown = with_real_batch(
        is_jagged(given) ? given : for_each_sequence(given, scope().batch()), place);
    if (is_jagged(shown)) {
      return shown;
    }
    // As for x[:, 0]: a view stays one if the caller can see what it is a view of.
    const Tensor source = behind(given);
    if (!is_jagged(given) || !holds_data(source) ||
        (was_made(source) && (is_only_holder || source.is_same(given)))) {
      return shown.clone(at::MemoryFormat::Contiguous);
    }
    if (!origin_of(given)) {
      return is_jagged(base_of(shown)) ? shown.clone(at::MemoryFormat::Contiguous) : shown;
    }
    return in_place_of_view(shown.clone(at::MemoryFormat::Contiguous), given,
                            [place](const Tensor& whole) { return with_real_batch(whole, place); });
  }

  // Each sequence's part of the code's tensor, with its batch of one.
  std::vector<Tensor> pieces(const Tensor& x) const {
    const Enter own_work(&scope(), true);
    return is_jagged(x) ? batch_first(x).unbind() : std::vector<Tensor>(scope().batch(), x);
  }

  std::optional<int64_t> place_of_batch(const Tensor& x) const {
    const Enter own_work(&scope(), true);
    return scope().place_of_batch(x);
  }

  // The gradient for an input of an autograd.Function, which may be shared or hidden.
  Tensor fit_gradient(const Tensor& grad, bool is_hidden) const {
    const Enter own_work(&scope(), true);
    if (is_jagged(grad) == is_hidden) {
      return grad;
    }
    if (is_hidden) {
      return for_each_sequence(grad, scope().batch());
    }
    return position_of(grad).is_uniform() ? unwrap(grad).values.sum(0) : batch_first(grad).sum(0);
  }

 private:
  void meet_history(const Tensor& x) override {
    if (met_.insert(torch::autograd::impl::grad_fn_unsafe(x)->sequence_nr()).second) {
      const py::gil_scoped_acquire gil;
      on_history(py::cast(this, py::return_value_policy::reference), x);
    }
  }

  void meet_saving_hooks() override {
    PyObject* unpack =
        at::SavedTensorDefaultHooks::get_tls_state().stack.top().second.ptr(getPyInterpreter());
    if (!Py_IS_TYPE(unpack, reinterpret_cast<PyTypeObject*>(resuming_hook_class.ptr()))) {
      const py::gil_scoped_acquire gil;
      on_saving_hooks(py::cast(this, py::return_value_policy::reference));
    }
  }

  std::optional<Tensors> vmap(const Mapped& function, const Tensors& rows) override {
    const py::gil_scoped_acquire gil;
    try {
      return py::module_::import("torch")
          .attr("vmap")(py::cpp_function(function), py::arg("randomness") = "different")(rows)
          .cast<Tensors>();
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) {
        throw;
      }
      return std::nullopt;
    }
  }

  std::unordered_set<uint64_t> met_;
};

// Nodes of a graph enter and leave these, so no Python frame can hold them.
thread_local std::optional<Run> traced_run;

void end_traced_run() {
  if (traced_run) {
    traced_run->exit();
    traced_run.reset();
  }
}

Tensors enter_traced_run(Tensors arguments) {
  TORCH_CHECK(!traced_run && !arguments.empty(), "a traced scope needs arguments, and cannot nest");
  const Tensor& first = arguments[0];
  traced_run.emplace(is_jagged(first) ? structure_of(first).raggedness->batch() : first.sym_size(0),
                     Run::Traced{});
  traced_run->enter();
  for (Tensor& x : arguments) {
    x = traced_run->take(x, is_jagged(x) ? position_of(x).dim() : 0);
  }
  return arguments;
}

Tensors leave_traced_run(Tensors results) {
  TORCH_CHECK(traced_run, "no traced scope has been entered");
  Scope& scope = traced_run->scope();
  for (Tensor& x : results) {
    const Enter own_work(&scope, true);
    x = with_real_batch(is_jagged(x) ? x : for_each_sequence(x, scope.sym_batch()),
                        scope.place_of_batch(x));
  }
  end_traced_run();
  return results;
}

struct Outside : Enter {
  Outside() : Enter(nullptr) {}
};

// A context manager that holds a Guard.
template <class Guard>
void define_guard(py::module_& module, const char* name) {
  struct Holder {
    std::optional<Guard> guard;
  };
  py::class_<Holder>(module, name)
      .def(py::init())
      .def("__enter__", [](Holder& holder) { holder.guard.emplace(); })
      .def("__exit__", [](Holder& holder, const py::args&) { holder.guard.reset(); });
}

void attach_scope(py::type interruption, py::object history, py::object hooks,
                  py::type hook_class) {
  interrupted = interruption.release();
  on_history = history.release();
  on_saving_hooks = hooks.release();
  resuming_hook_class = hook_class.release();
}

// The same for a Python object: the one for each sequence, if they are all equal.
void split_by(const std::string& cause, const std::vector<int64_t>& answers) {
  agreed(host_vector(answers), cause);
}

void refuse(const std::string& cause) {
  Scope::current()->refuse(cause);
}

Tensor hide(const Tensor& x, bool holds_data) {
  return static_cast<Run*>(Scope::current()->watcher.load())->adopt(x, holds_data);
}

// The argument as it now stands, the size of its batch, and the dim that shows that.
std::tuple<Tensor, int64_t, std::optional<int64_t>> describe_batch(const Tensor& given) {
  const Tensor x = current(given);
  const Structure& structure = structure_of(x);
  return {x, structure.raggedness->batch().expect_int(),
          structure.batch.is_hidden() ? std::nullopt : std::optional(structure.batch.dim())};
}

Tensor show(const Tensor& x) {
  TORCH_CHECK_NOT_IMPLEMENTED(x.dim() > 0 && is_number(x.sym_size(0), 1),
                              "expected a batch of one, but got shape ", x.sym_sizes());
  return is_jagged(x) ? with_real_batch(x, 0) : x;
}

// The code's own op, whose new dim is declared to be the batch of one.
Tensor with_batch_in_front(const Tensor& x) {
  Tensor result = x.unsqueeze(0);
  if (Scope* scope = Scope::watching()) {
    const Unwatched own_work;
    scope->set_place_of_batch(result, 0);
  }
  return result;
}

template <class Result, class... Arguments, class Method>
auto on_run(Method method) {
  return [method](PythonRun& run, Arguments... arguments) -> Result {
    HANDLE_TH_ERRORS
    return std::invoke(method, run, arguments...);
    END_HANDLE_TH_ERRORS_PYBIND
  };
}

} // namespace

void define_scope(py::module_& module) {
  using Place = std::optional<int64_t>;
  using In = const Tensor&;
  py::class_<PythonRun>(module, "Run", py::dynamic_attr())
      .def(py::init<int64_t>())
      .def("part",
           [](PythonRun& parent, std::vector<int64_t> rows, bool hides) {
             return std::make_unique<PythonRun>(parent, std::move(rows), hides);
           })
      .def("resumed",
           [](const PythonRun& forward) {
             return std::make_unique<PythonRun>(forward, Run::Resumed{});
           })
      .def("__enter__", on_run<void>(&Run::enter))
      .def("__exit__", [](PythonRun& run, py::handle, py::handle, py::handle) { run.exit(); })
      .def("map", &Run::map)
      .def("take", on_run<Tensor, In, Place, const std::optional<Tensor>&>(&Run::take))
      .def("share", on_run<void, In>(&Run::share))
      .def("resolve", on_run<Tensor, In>(&Run::resolve))
      .def("holds_data", on_run<bool, In>(&Run::holds_data))
      .def("is_argument", on_run<bool, In>(&Run::is_argument))
      .def("end_part", on_run<void>(&Run::end_part))
      .def("written_arguments", on_run<std::vector<Tensor>>(&Run::written_arguments))
      .def("owns", on_run<bool, In>(&Run::owns))
      .def("result", on_run<Tensor, In, bool>(&PythonRun::result))
      .def("pieces", on_run<std::vector<Tensor>, In>(&PythonRun::pieces))
      .def("place_of_batch", on_run<Place, In>(&PythonRun::place_of_batch))
      .def("fit_gradient", on_run<Tensor, In, bool>(&PythonRun::fit_gradient))
      .def("finish", on_run<std::vector<std::pair<Tensor, Tensor>>>(&Run::finish))
      .def("undo", on_run<void>([](PythonRun& run) { run.journal().undo(); }))
      .def("written", [](PythonRun& run) { return run.journal().regions(); })
      .def("has_communicated", &Run::has_communicated)
      .def("interruption", [](const PythonRun& run) -> py::object {
        const auto& why = run.scope().interruption();
        return why ? py::object(py::make_tuple(why->cause, why->answers)) : py::none();
      });
  define_guard<Outside>(module, "Outside");
  define_guard<Unwatched>(module, "Unwatched");
  module.def("storage_of", [](In x) { return reinterpret_cast<uintptr_t>(storage_of(x)); });
  module.def("storage_behind",
             [](In x) { return reinterpret_cast<uintptr_t>(storage_of(behind(x))); });
  module.def("attach_scope", attach_scope);
  module.def("enter_traced_run", torch::wrap_pybind_function(enter_traced_run));
  module.def("leave_traced_run", torch::wrap_pybind_function(leave_traced_run));
  module.def("end_traced_run", end_traced_run);
  module.def("is_in_scope", [] { return Scope::current() != nullptr; });
  module.def("is_of_a_scope", [](In x) { return is_jagged(x) && impl_of(x).scope() != nullptr; });
  module.def("with_batch_in_front", torch::wrap_pybind_function(with_batch_in_front));
  define(module, "for_each_sequence", hidden);
  define(module, "split_by", split_by);
  define(module, "refuse", refuse);
  define(module, "hide", hide);
  define(module, "show", show);
  define(module, "describe_batch", describe_batch);
  define(module, "mark_left_behind", mark_left_behind);
  module.def("as_joined_views", [](In x) { return read_only(x, "a split batched call"); });
}

} // namespace jagged
