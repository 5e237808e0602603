// Losses over classes. Elementwise losses are in pointwise.cpp.
#include "core/layout/host_vector.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/lists/rules.h"

#include <ATen/core/Reduction.h>

namespace jagged {
namespace {

Tensor reduced(const Tensor& losses, int64_t reduction) {
  return reduction == at::Reduction::None  ? losses
         : reduction == at::Reduction::Sum ? losses.sum()
                                           : losses.mean();
}

// The classes are the ragged dim, as in choosing one of each sequence's candidates.
Tensor among_candidates(Call& call, const Tensor& input, const Tensor& target, bool takes_logits) {
  TORCH_CHECK(!call.tensor("weight").defined(), call.name(),
              ": class weights need a fixed number of classes, but dim 1 of shape ",
              input.sym_sizes(), " is ragged");
  const Tensor scores = takes_logits ? input.log_softmax(1) : input;
  const double smoothing = call.get<double>("label_smoothing").value_or(0);
  const int64_t reduction = call["reduction"].toInt();
  const auto smoothed = [&](const Tensor& chosen) {
    return smoothing == 0 ? -chosen : chosen * (smoothing - 1) - scores.mean(1) * smoothing;
  };
  if (target.is_floating_point()) {
    return reduced(smoothed((scores * target).sum(1)), reduction);
  }
  // Question answering ignores a target that lies just beyond its sequence.
  const SymInt ignore = call["ignore_index"].toSymInt();
  const Tensor ignored = is_ragged(ignore)
                             ? target == as_column(raggedness_of(ignore)->lengths(), target.dim())
                             : target == at::Scalar(ignore);
  const Tensor losses =
      smoothed(scores.gather(1, target.masked_fill(ignored, 0).unsqueeze(1)).squeeze(1))
          .masked_fill(ignored, 0);
  return reduction == at::Reduction::Mean ? losses.sum() / (~ignored).sum()
                                          : reduced(losses, reduction);
}

// (B, C, j, ...) against (B, j, ...): each row is one sample of the dense loss.
template <bool kTakesLogits>
Results classification(Call& call) {
  const Tensor input = call.tensor();
  const Tensor target = call.tensor(1);
  TORCH_CHECK(is_jagged(input), call.name(),
              ": the input must be jagged when the target is, but has shape ", input.sym_sizes());
  if (structure_of(input).is_ragged(1)) {
    return among_candidates(call, input, target, kTakesLogits);
  }
  const Jagged x = unwrap(input);
  const Structure per_sample = x.structure.after_remove({1});
  const Structure& expected = target.dim() == input.dim() ? x.structure : per_sample;
  TORCH_CHECK(target.dim() >= input.dim() - 1 && target.dim() <= input.dim(), call.name(),
              ": the target must have the shape of the input, ", input.sym_sizes(),
              ", with or without its classes, but has ", target.sym_sizes());
  call[1] = move_dim(
      values_as(call.name(), make_ragged(call.name(), target, expected.dim, x.batch()), expected),
      expected.dim - 1, 0);
  const Tensor losses = call.on(x.rows()).tensor();
  return losses.dim() == 0 ? losses : wrap(Jagged::from_rows(losses, per_sample));
}

// The dense op would need all sequences padded to the longest.
Results ctc_loss(Call& call) {
  const Tensor log_probs = call.tensor();
  TORCH_CHECK(
      is_jagged(log_probs) && log_probs.dim() == 3 && position_of(log_probs).is_at(1) &&
          structure_of(log_probs).dim == 1,
      "ctc_loss: log_probs must have shape (j, batch, classes), as from transpose(0, 1), but got ",
      log_probs.sym_sizes());
  const auto vector = [&](const char* name) {
    const Tensor given = call[name].isTensor() ? on_host(call.tensor(name).flatten())
                                               : host_vector(call[name].toIntVector());
    TORCH_CHECK(given.size(0) == log_probs.size(1), "ctc_loss: ", name,
                " must have one element for each of ", log_probs.size(1), " sequences, but has ",
                given.size(0));
    return given;
  };
  const Tensor input_lengths = vector("input_lengths");
  const Tensor target_lengths = vector("target_lengths");
  const Tensor targets = call.tensor(1);
  const std::vector<Tensor> inputs = log_probs.unbind(1);
  const std::vector<Tensor> labels =
      targets.dim() == 1 ? targets.split_with_sizes(numbers(target_lengths)) : targets.unbind();
  TORCH_CHECK(labels.size() == inputs.size(), "ctc_loss: expected targets for each of ",
              inputs.size(), " sequences, but got ", labels.size());
  std::vector<Tensor> losses;
  for (size_t i = 0; i < inputs.size(); ++i) {
    losses.push_back(at::ctc_loss(inputs[i].unsqueeze(1), labels[i].unsqueeze(0),
                                  numbers(input_lengths)[i], numbers(target_lengths)[i],
                                  call["blank"].toInt(), at::Reduction::None,
                                  call["zero_infinity"].toBool()));
  }
  const int64_t reduction = call["reduction"].toInt();
  return reduced(reduction == at::Reduction::Mean
                     ? at::cat(losses) / target_lengths.clamp_min(1).to(log_probs.device())
                     : at::cat(losses),
                 reduction);
}

// The gradient as an op, as torch.nested offers it.
Results embedding_backward(Call& call) {
  const Jagged indices = unwrap(call.tensor(1));
  call[1] = indices.values;
  return call.on(values_as(call.name(), unwrap(call.tensor()), indices.structure));
}

const RuleTable kRules("Losses",
                       {
                           {"cross_entropy_loss", classification<true>, "D",
                            kAcrossBatch.with(lists::classification)},
                           {"nll_loss_nd nll_loss", classification<false>, "D",
                            kAcrossBatch.with(lists::classification)},
                           {"triplet_margin_loss", decompose, "C", kComposite},
                           {"ctc_loss", ctc_loss, "L", kOwn},
                           {"embedding_dense_backward", embedding_backward, "D", kAcrossBatch},
                       });

} // namespace
} // namespace jagged
