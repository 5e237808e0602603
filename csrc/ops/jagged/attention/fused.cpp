// The private ops that run the attention kernels, and the derivative that joins them.
//
// Each pass has a second op with more results, for the calls that need them. Exported programs name
// the first, so its results stay as they are. Only the first may hand a call to ATen's flash
// kernel. Where the user has switched that off, the forward pass takes a third op, so that the
// backward pass follows it whatever the setting is by then.
#include "ops/jagged/attention/fused.h"

#include "ops/jagged/attention/flash.h"
#include "ops/jagged/attention/shared_bias.h"
#include "ops/jagged/attention/unfused.h"
#include "ops/jagged/define.h"
#include "ops/jagged/recycling.h"

#include <torch/csrc/autograd/autograd.h>

namespace jagged {
namespace {

using torch::jit::Stack;
using Tables = AttentionCall::Tables;

constexpr const char* kOp = kAttention;
constexpr size_t kFields = std::tuple_size_v<decltype(AttentionCall().fields())>;
constexpr size_t kTables = Tables::kAll.size();

constinit const prim::Handle kForward("_attention"),
    kForwardWithRemainder("_attention_with_remainder"),
    kForwardWithoutFlash("_attention_without_flash"), kForwardOnCache("_attention_on_cache");
constinit const prim::Handle kBackward("_attention_backward"),
    kBackwardWithTables("_attention_backward_with_tables");

void push_call(Stack& stack, AttentionCall call) {
  std::apply([&](auto&... fields) { (stack.emplace_back(std::move(fields)), ...); }, call.fields());
}

AttentionCall call_from(at::ArrayRef<IValue> arguments) {
  AttentionCall call;
  const IValue* next = arguments.begin();
  std::apply([&]<class... T>(T&... fields) { ((fields = next++->to<T>()), ...); }, call.fields());
  return call;
}

AttentionCall pop_call(Stack& stack) {
  AttentionCall call = call_from(torch::jit::last(stack, kFields));
  torch::jit::drop(stack, kFields);
  return call;
}

template <bool kWithRemainder, bool kMayFlash>
void run_forward(const Backend& backend, const AttentionCall& call, Stack* stack) {
  AttentionProblem problem(backend, call);
  if (kMayFlash && flash_serves(problem, false)) {
    const Attended results = flash_forward(problem);
    return torch::jit::push(*stack, results.output, results.logsumexp);
  }
  const Attended results{new_recycled(call.query, problem.output_shape()),
                         problem.new_wide(problem.logsumexp_shape())};
  const Tensor remainder = kWithRemainder ? new_like(results.logsumexp) : Tensor();
  // Dropout must draw what it will draw in the backward pass's chunks.
  if (call.pair_starts && call.options.dropout > 0 && !is_complete(results.logsumexp)) {
    for_each_chunk(call, [&](const BiasChunk& chunk) {
      AttentionProblem part(backend, chunk.call);
      kernels::Attention arguments =
          part.for_kernel({chunk.queries_of(results.output), chunk.queries_of(results.logsumexp)});
      arguments.remainder = kWithRemainder ? chunk.queries_of(remainder).data_ptr() : nullptr;
      backend.kernels->attention(arguments);
    });
  } else if (!is_complete(results.logsumexp)) {
    kernels::Attention arguments = problem.for_kernel(results);
    arguments.remainder = kWithRemainder ? remainder.data_ptr() : nullptr;
    backend.kernels->attention(arguments);
  }
  torch::jit::push(*stack, results.output, results.logsumexp);
  if (kWithRemainder) {
    stack->emplace_back(remainder);
  }
}

template <bool kWithRemainder, bool kMayFlash>
void forward(const Backend& backend, Stack* stack) {
  run_forward<kWithRemainder, kMayFlash>(backend, pop_call(*stack), stack);
}

void forward_on_cache(const Backend& backend, Stack* stack) {
  const auto page_size = torch::jit::pop(*stack).toOptional<int64_t>();
  const auto key_starts = torch::jit::pop(*stack).toOptional<Tensor>();
  AttentionCall call = pop_call(*stack);
  call.key_starts = key_starts;
  call.page_size = page_size;
  run_forward<false, false>(backend, call, stack);
}

void run_kernel_backward(AttentionProblem& problem, const Attended& results, const Attended& grads,
                         at::TensorList gradients, const Tables& by_head,
                         const int64_t* pair_offsets = nullptr) {
  const AttentionCall& call = problem.call();
  const Tensor delta = problem.new_wide(problem.logsumexp_shape());
  problem.backend().kernels->attention_backward(
      problem.for_kernel(results),
      {problem.heads(grads.output), gradients[0].data_ptr(), gradients[1].data_ptr(),
       gradients[2].data_ptr(), delta.data_ptr(),
       grads.logsumexp.defined() ? problem.contiguous(grads.logsumexp) : nullptr,
       problem.tables(by_head), pair_offsets});
  if (by_head.sinks) { // a sink is a key whose value is zero
    const Tensor weights = (call.tables.sinks->t() - results.logsumexp).exp_();
    by_head.sinks->sub_((weights * delta).sum(0).unsqueeze(1));
  }
}

// The gradients of query, key and value. Those of the tables that are in `by_head` are added to it.
std::vector<Tensor> run_backward(AttentionProblem& problem, const Attended& results,
                                 const Attended& grads, const Tables& by_head) {
  const AttentionCall& call = problem.call();
  std::vector<Tensor> gradients;
  for (const Tensor& input : {call.query, call.key, call.value}) {
    gradients.push_back(new_recycled(input, input.sym_sizes()));
  }
  if (is_opaque(call.query)) {
    return gradients;
  }
  if (!call.pair_starts) {
    run_kernel_backward(problem, results, grads, gradients, by_head);
    return gradients;
  }
  for_each_chunk(call, [&](const BiasChunk& chunk) {
    AttentionProblem part(problem.backend(), chunk.call);
    const auto own = [&](const Attended& all) {
      return Attended{chunk.queries_of(all.output), chunk.queries_of(all.logsumexp)};
    };
    Tables copies;
    if (by_head.pair_bias) {
      copies.pair_bias = part.new_wide({call.query.size(1), numbers(chunk.offsets).back()}).zero_();
    }
    const Tensor offsets = upload(chunk.offsets, call.query.device());
    run_kernel_backward(
        part, own(results), own(grads),
        {chunk.queries_of(gradients[0]), chunk.keys_of(gradients[1]), chunk.keys_of(gradients[2])},
        copies, offsets.const_data_ptr<int64_t>());
    if (by_head.pair_bias) {
      chunk.add_gradient(*by_head.pair_bias, *copies.pair_bias);
    }
  });
  return gradients;
}

// With tables, bit i of the last argument asks for the gradient of table i of Tables::kAll. It
// comes with a row for each head, and the others come empty.
template <bool kWithTables>
void backward(const Backend& backend, Stack* stack) {
  const int64_t wanted = kWithTables ? torch::jit::pop(*stack).toInt() : 0;
  Attended grads{{}, torch::jit::pop(*stack).toOptional<Tensor>().value_or(Tensor())};
  const AttentionCall call = pop_call(*stack);
  Attended results;
  torch::jit::pop(*stack, grads.output, results.output, results.logsumexp);

  AttentionProblem problem(backend, call);
  check_matches(kOp, "grad", grads.output, problem.output_shape(), call.query);
  check_matches(kOp, "output", results.output, problem.output_shape(), call.query);
  check_matches(kOp, "logsumexp", results.logsumexp, problem.logsumexp_shape(),
                problem.new_wide({}));
  if (grads.logsumexp.defined()) {
    check_matches(kOp, "grad_logsumexp", grads.logsumexp, problem.logsumexp_shape(),
                  results.logsumexp);
  }
  Tables by_head;
  for (size_t i = 0; i < kTables; ++i) {
    if (const OptionalTensor& table = call.tables.*Tables::kAll[i];
        table && (wanted >> i & 1) != 0) {
      by_head.*Tables::kAll[i] =
          problem.new_wide({call.query.sym_size(1), table->sym_size(1)}).zero_();
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!by_head.alibi_slopes, kOp,
                              ": the fused op has no gradient for alibi_slopes");
  for (Tensor& gradient : !kWithTables && !grads.logsumexp.defined() && flash_serves(problem, true)
                              ? flash_backward(problem, results, grads.output)
                              : run_backward(problem, results, grads, by_head)) {
    stack->emplace_back(std::move(gradient));
  }
  for (size_t i = 0; kWithTables && i < kTables; ++i) {
    stack->emplace_back((by_head.*Tables::kAll[i]).value_or(problem.new_wide({0})));
  }
}

// The two functions below give a call that has gradients in place of query, key and value, and of
// the tables that are `wanted`.

AttentionCall fused_gradients(AttentionCall call, const Tables& wanted, const Attended& results,
                              const Attended& grads, bool may_flash) {
  int64_t bits = 0;
  for (size_t i = 0; i < kTables; ++i) {
    bits |= int64_t{(wanted.*Tables::kAll[i]).has_value()} << i;
  }
  Stack stack{grads.output, results.output, results.logsumexp};
  push_call(stack, call);
  stack.push_back(grads.logsumexp.defined() ? grads.logsumexp : IValue());
  const bool is_plain = may_flash && bits == 0;
  if (!is_plain) {
    stack.emplace_back(bits);
  }
  (is_plain ? kBackward : kBackwardWithTables).call(stack);
  call.query = stack[0].toTensor();
  call.key = stack[1].toTensor();
  call.value = stack[2].toTensor();
  for (size_t i = 0; i < kTables; ++i) {
    if (const OptionalTensor& table = wanted.*Tables::kAll[i]) {
      call.tables.*Tables::kAll[i] = at::sum_to(stack[3 + i].toTensor(), table->sym_sizes());
    }
  }
  return call;
}

// These gradients can be differentiated in their turn.
AttentionCall unfused_gradients(AttentionCall call, const Tables& wanted, const Attended& grads) {
  TORCH_CHECK_NOT_IMPLEMENTED(call.options.dropout == 0, kOp,
                              ": a second or forward-mode derivative needs dropout_p = 0, but got ",
                              call.options.dropout);
  std::vector<Tensor*> places{&call.query, &call.key, &call.value};
  for (const auto table : Tables::kAll) {
    if (wanted.*table) {
      places.push_back(&*(call.tables.*table));
    }
  }
  const at::AutoGradMode recording(true);
  // Aliases tell the inputs apart when they are one tensor.
  Gradients inputs;
  for (Tensor* place : places) {
    *place = inputs.emplace_back(as_input(*place));
  }
  const Attended again = attend_unfused(call);
  const Gradients found =
      grads.logsumexp.defined()
          ? torch::autograd::grad({again.output, again.logsumexp}, inputs,
                                  {grads.output, grads.logsumexp}, true, true)
          : torch::autograd::grad({again.output}, inputs, {grads.output}, true, true);
  for (size_t i = 0; i < places.size(); ++i) {
    *places[i] = found[i];
  }
  return call;
}

// A query's gradients are linear in its weights, so this makes up for the kernel's being too large.
Attended corrected(const Attended& grads, const Tensor& remainder) {
  const Tensor factors = remainder.neg().exp_();
  return {grads.output * cast(factors, grads.output.scalar_type()).unsqueeze(2),
          grads.logsumexp.defined() ? grads.logsumexp * factors : Tensor()};
}

Tables wanted_tables(const Recorded& r) {
  const auto& declared = kForward.schema().arguments();
  Stack arguments = r.arguments;
  for (size_t i = 0; i < kFields; ++i) {
    if (!r.wanted[i] && declared[i].type()->kind() == c10::TypeKind::OptionalType) {
      arguments[i] = IValue();
    }
  }
  return call_from(arguments).tables;
}

template <bool kMayFlash>
Gradients derivative(const Recorded& r) {
  const AttentionCall call = call_from(r.arguments);
  const Tables wanted = wanted_tables(r);
  const Attended grads{r.grad.defined()
                           ? r.grad
                           : at::zeros_symint({call.query.sym_size(0), call.query.sym_size(1),
                                               call.value.sym_size(2)},
                                              call.query.options()),
                       call.options.silu ? Tensor() : r.second_grad};
  Stack placed;
  push_call(placed,
            r.is_differentiated
                ? unfused_gradients(call, wanted, grads)
                : fused_gradients(call, wanted, {r.results[0], r.results[1]},
                                  r.results.size() > 2 ? corrected(grads, r.results[2]) : grads,
                                  kMayFlash));
  Gradients gradients;
  for (size_t i = 0; i < kFields; ++i) {
    gradients.push_back(r.wanted[i] ? placed[i].toTensor() : Tensor());
  }
  return gradients;
}

using Pass = void (*)(const Backend&, Stack*);

class BoxedPass final : public c10::OperatorKernel {
 public:
  BoxedPass(Pass pass, const Backend& backend) : pass_(pass), backend_(backend) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    const IValue& first = torch::jit::peek(*stack, 0, op.schema().arguments().size());
    const c10::OptionalDeviceGuard guard(backend_.device_to_guard(first.toTensor()));
    pass_(backend_, stack);
  }

 private:
  Pass pass_;
  Backend backend_;
};

Definition define_boxed(const prim::Handle& op, const std::string& arguments, size_t results,
                        Pass pass, Derivative derivative = {}) {
  const std::vector<std::string> tensors(results, "Tensor");
  return {
      &op, c10::str("(", arguments, ") -> (", c10::Join(", ", tensors), ")"),
      [pass](const Backend& backend) {
        return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedPass>(pass, backend));
      },
      derivative};
}

} // namespace

bool can_fuse_attention(const Tensor& query) {
  return Backend::has_kernel_float_type(query) && !query.is_meta() &&
         kForward.has_kernels_on(query.device());
}

Attended attend_fused(AttentionCall call) {
  const bool masked = (call.tables.key_bias || call.tables.pair_bias) && !call.options.silu;
  const prim::Handle& unmasked = call.query.is_cpu() || at::globalContext().userEnabledFlashSDP()
                                     ? kForward
                                     : kForwardWithoutFlash;
  Stack stack;
  const OptionalTensor key_starts = call.key_starts;
  const std::optional<int64_t> page_size = call.page_size;
  push_call(stack, std::move(call));
  if (key_starts) {
    torch::jit::push(stack, key_starts, page_size);
  }
  (key_starts ? kForwardOnCache : masked ? kForwardWithRemainder : unmasked).call(stack);
  return {stack[0].toTensor(), stack[1].toTensor()};
}

std::vector<Definition> attention_primitives() {
  const auto by = [](auto function) {
    return Derivative{function, Keep::Both, /*has_second_result=*/true, /*is_lazy=*/true};
  };
  const std::string arguments = c10::str("Tensor grad, Tensor output, Tensor logsumexp, ",
                                         AttentionCall::kSchema, ", Tensor? grad_logsumexp=None");
  return {
      define_boxed(kForward, AttentionCall::kSchema, 2, forward<false, true>, by(derivative<true>)),
      define_boxed(kForwardWithoutFlash, AttentionCall::kSchema, 2, forward<false, false>,
                   by(derivative<false>)),
      define_boxed(kForwardWithRemainder, AttentionCall::kSchema, 3, forward<true, false>,
                   by(derivative<true>)),
      define_boxed(
          kForwardOnCache,
          c10::str(AttentionCall::kSchema, ", Tensor? key_starts=None, int? page_size=None"), 2,
          forward_on_cache),
      define_boxed(kBackward, arguments, 3, backward<false>),
      define_boxed(kBackwardWithTables, arguments + ", int wanted=0", 3 + kTables, backward<true>),
  };
}

} // namespace jagged
