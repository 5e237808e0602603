// These must come before the older vmap's header, which has functions of the same names.
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>

// The rest.
#include "core/tracing/symbolic.h"
#include "ops/jagged/mapping.h"

namespace jagged {
namespace {

namespace functorch = at::functorch;
using torch::jit::Stack;

// f gets the tensor below this level and its mapped dim, if it has one.
IValue replaced(const IValue& value, int64_t level,
                c10::function_ref<Tensor(const Tensor&, std::optional<int64_t>)> f) {
  const auto one = [&](const Tensor& x) {
    return x.defined() ? std::apply(f, functorch::unwrapTensorAtLevel(x, level)) : x;
  };
  if (value.isTensorList()) {
    std::vector<Tensor> all = value.toTensorVector();
    std::ranges::transform(all, all.begin(), one);
    return all;
  }
  return value.isTensor() ? one(value.toTensor()) : value;
}

bool has_columns(const c10::Argument& argument) {
  constexpr std::array<std::string_view, 5> kNames{"values", "dense", "source", "grad", "output"};
  return std::ranges::count(kNames, argument.name()) > 0;
}

template <bool kIsByColumns>
void run_mapped(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
  const auto layer = functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, op.schema().name(), ": a tensor has escaped from vmap");
  const int64_t level = layer->layerId(), size = layer->batchSize().expect_int();
  const auto& declared = op.schema().arguments();
  const Stack given = torch::jit::pop(*stack, declared.size());
  bool is_any_mapped = false, fits_columns = kIsByColumns;
  for (size_t i = 0; i < given.size(); ++i) {
    replaced(given[i], level, [&](const Tensor& x, std::optional<int64_t> dim) {
      is_any_mapped = is_any_mapped || dim;
      fits_columns = fits_columns && (has_columns(declared[i]) ? x.dim() > (dim ? 1 : 0) : !dim);
      return x;
    });
  }
  if (!is_any_mapped) {
    stack->insert(stack->end(), given.begin(), given.end());
    return op.callBoxed(stack);
  }
  if (fits_columns) {
    for (size_t i = 0; i < given.size(); ++i) {
      stack->push_back(replaced(given[i], level, [&](const Tensor& x, std::optional<int64_t> dim) {
        return dim ? x.movedim(*dim, -1)
               : has_columns(declared[i])
                   ? x.unsqueeze(-1).expand_symint(concat(x.sym_sizes(), {size}))
                   : x;
      }));
    }
    op.callBoxed(stack);
    const Tensor result = torch::jit::pop(*stack).toTensor();
    return torch::jit::push(*stack, functorch::makeBatched(result, result.dim() - 1, level));
  }
  TORCH_CHECK(size > 0, op.schema().name(), ": vmap needs at least one item, but got none");
  std::vector<std::vector<Tensor>> results(op.schema().returns().size());
  for (int64_t item = 0; item < size; ++item) {
    Stack own;
    for (const IValue& argument : given) {
      own.push_back(replaced(argument, level, [&](const Tensor& x, std::optional<int64_t> dim) {
        return dim ? x.select(*dim, item) : x;
      }));
    }
    op.callBoxed(own);
    for (size_t i = 0; i < own.size(); ++i) {
      const Tensor& result = results[i].emplace_back(own[i].toTensor());
      TORCH_CHECK_NOT_IMPLEMENTED(result.sizes() == results[i][0].sizes(), op.schema().name(),
                                  ": under vmap, each item's result must have one shape, but got ",
                                  results[i][0].sizes(), " and ", result.sizes());
    }
  }
  for (const std::vector<Tensor>& items : results) {
    stack->emplace_back(functorch::makeBatched(at::stack(items), 0, level));
  }
}

} // namespace

torch::CppFunction vmap_kernel(bool is_by_columns) {
  return is_by_columns ? torch::CppFunction::makeFromBoxedFunction<run_mapped<true>>()
                       : torch::CppFunction::makeFromBoxedFunction<run_mapped<false>>();
}

} // namespace jagged
