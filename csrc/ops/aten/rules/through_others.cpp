// Ops that only call other ops, whose rules then serve.
#include "ops/aten/engine/rule.h"

namespace jagged {
namespace {

// x_copy is the view op x, and a copy.
Results copy_of_view(Call& call) {
  std::string name = call.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(name.ends_with("_copy"), name, " has no rule for jagged tensors");
  name.resize(name.rfind('_'));
  const auto view = c10::Dispatcher::singleton().findSchema({name, call.schema().overload_name()});
  TORCH_CHECK_NOT_IMPLEMENTED(view && view->schema().arguments().size() == call.arguments().size(),
                              call.op().operator_name(), " has no rule for jagged tensors");
  return Call(*view, call.arguments()).finish().map([](const Tensor& result) {
    return result.clone(at::MemoryFormat::Contiguous);
  });
}

// ATen's general kernel for these calls the plain op on each tensor.
Results for_each(Call& call) {
  Results results;
  results.swap(call.arguments());
  call.op().callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, results);
  return results;
}

Results meshgrid(Call& call) {
  std::vector<Tensor> vectors = call[0].toTensorVector();
  const std::string indexing = call.get<std::string>("indexing").value_or("ij");
  TORCH_CHECK(indexing == "ij" || indexing == "xy",
              "meshgrid: indexing must be 'ij' or 'xy', but got ", indexing);
  const int64_t count = std::ssize(vectors);
  for (int64_t i = 0; i < count; ++i) {
    TORCH_CHECK(vectors[i].dim() <= 1 && vectors[i].dtype() == vectors[0].dtype(),
                "meshgrid: expected vectors of dtype ", vectors[0].dtype(), ", but got ",
                vectors[i].dtype(), " of shape ", vectors[i].sym_sizes());
    while (vectors[i].dim() < count) {
      vectors[i] = vectors[i].unsqueeze(-1);
    }
    vectors[i] = vectors[i].movedim(0, indexing == "xy" && i < 2 && count > 1 ? 1 - i : i);
  }
  return at::broadcast_tensors(vectors);
}

const RuleTable kCopies("Copies and factories", {{"narrow_copy", copy_of_view, "C", kComposite}},
                        at::Tag::view_copy);

const RuleTable kRules(
    "Joining and rearranging",
    {
        {"atleast_1d atleast_2d atleast_3d column_stack dstack hstack row_stack vstack", decompose,
         "C", kComposite},
        {"meshgrid", meshgrid, "C", kComposite},
    });

const RuleTable kLists("Lists of tensors", {{"_foreach_*", for_each, "C", kComposite}});

} // namespace
} // namespace jagged
