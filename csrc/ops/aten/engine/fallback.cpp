#include "ops/aten/engine/fallback.h"

#include "core/tensor/construct.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/each_alone.h"
#include "ops/aten/engine/sequence_calls.h"
#include "ops/aten/engine/write.h"

namespace jagged {
namespace {

using Operand = SequenceCalls::Operand;
using Tensors = std::vector<Tensor>;
// Where each result has its batch dim. An empty placeholder, such as lstsq's residuals, has none.
using Positions = std::vector<std::optional<BatchPosition>>;

// Each dense operand that has the batch's size doubles the readings to try.
constexpr size_t kMostCandidates = 5;

bool is_inexact(const Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

// A batch may round differently from one sequence.
bool agree(const Tensor& a, const Tensor& b) {
  if (!is_inexact(a) || a.numel() == 0) {
    return a.equal(b);
  }
  const double share = a.itemsize() < 4 ? 5e-2 : 1e-3;
  const auto largest = b.abs().nan_to_num(0, 0, 0).max().item<double>();
  return a.allclose(b, 0, share * largest + 1e-6, true);
}

// Some ops update running statistics without declaring it. A trial must not.
Tensor spare_copy(const Tensor& shared) {
  return shared.dim() == 1 ? shared.clone() : shared;
}

bool shows_batch(const Tensor& x) {
  return is_jagged(x) && !has_hidden_batch(x);
}

class Fallback {
 public:
  explicit Fallback(Call& call) : call_(call), calls_(call) {
    const auto& all = calls_.operands();
    model_ = &*std::ranges::find_if(all, shows_batch, &Operand::given);
    // The smallest sequence that is not empty, if there is one.
    const auto cost = [&](int64_t i) {
      const int64_t count = c10::multiply_integers(calls_.sizes_of(i));
      return count > 0 ? count : std::numeric_limits<int64_t>::max();
    };
    for (int64_t i = 1; i < calls_.batch(); ++i) {
      sample_ = cost(i) < cost(sample_) ? i : sample_;
    }
  }

  // Whether the op treats the sequences apart. If it fails on the sample however the dense operands
  // are read, that error is raised.
  bool passes_trial() {
    const auto candidates = operands_of_batch_size();
    std::exception_ptr first_error;
    std::vector<size_t> running;
    bool took_three = false;
    for (size_t reading = 0; reading < size_t{1} << candidates.size(); ++reading) {
      choose(candidates, reading);
      try {
        const at::NoGradGuard no_grad;
        const Tensors alone = tensors_in(calls_.run({sample_}, {.shared = spare_copy}));
        running.push_back(reading);
        if (find_positions(alone)) {
          return true;
        }
        took_three = true;
      } catch (const std::exception&) {
        first_error = first_error ? first_error : std::current_exception();
      }
    }
    const bool ran = !running.empty();
    if (ran && !took_three) {
      return runs_on_a_batch_of_one(candidates, running);
    }
    if (!ran && !runs_without_batch_dim(candidates)) {
      std::rethrow_exception(first_error);
    }
    return !ran;
  }

  bool drops_batch_dim() const { return drops_batch_dim_; }

  Results run() {
    std::vector<Tensors> columns(positions_.size());
    Results first;
    for (int64_t i = 0; i < calls_.batch(); ++i) {
      const Results results = calls_.run({i});
      first = i == 0 ? results : first;
      const Tensors tensors = tensors_in(results);
      TORCH_CHECK_NOT_IMPLEMENTED(tensors.size() == columns.size(), call_.name(),
                                  ": every sequence must give ", columns.size(),
                                  " tensors, but sequence ", i, " gives ", tensors.size());
      for (size_t k = 0; k < columns.size(); ++k) {
        columns[k].push_back(without_batch(tensors[k], k));
        check_piece(columns[k].back(), columns[k].front(), i);
      }
    }
    return std::move(first).map([&, k = size_t{0}](const Tensor& own) mutable {
      const size_t index = k++;
      if (!positions_[index]) {
        TORCH_CHECK_NOT_IMPLEMENTED(
            std::ranges::all_of(columns[index], [](const Tensor& x) { return x.numel() == 0; }),
            call_.name(), ": result ", index, " is empty for some sequences only");
        return own;
      }
      const Tensor joined =
          join_sequences(call_.name(), columns[index], ragged_dims(columns[index], index));
      const Tensor result = with_batch_at(joined, *positions_[index]);
      return is_jagged(result) && aliases_operand(own) ? read_only(result, "the fallback") : result;
    });
  }

 private:
  using Candidates = std::vector<std::pair<size_t, int64_t>>; // an operand, and its batch dim

  bool is_atens() const { return call_.op().operator_name().getNamespace() == "aten"; }

  // Each bit of `reading` says whether to take a candidate in the less likely way.
  void choose(const Candidates& candidates, size_t reading) {
    for (size_t k = 0; const auto& [operand, dim] : candidates) {
      const bool is_likely = calls_.operands()[operand].given.dim() == model_->given.dim();
      const bool is_divided = is_likely != ((reading >> k++ & 1) != 0);
      calls_.divide(operand, is_divided ? std::optional(dim) : std::nullopt);
    }
  }

  // Other libraries have ops that refuse a larger batch. No trial can choose among their readings.
  bool runs_on_a_batch_of_one(const Candidates& candidates, const std::vector<size_t>& running) {
    if (is_atens()) {
      return false;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        running.size() == 1 || calls_.batch() == 1, call_.name(),
        ": it takes one sequence at a time, and a dense operand has the batch's size, ",
        calls_.batch(),
        ". Wrap the call in torch_jagged.batched, and name in per_sequence each operand that has "
        "a row for each sequence");
    choose(candidates, running[0]);
    const at::NoGradGuard no_grad;
    positions_.assign(tensors_in(calls_.run({sample_}, {.shared = spare_copy})).size(),
                      model_->position);
    return true;
  }

  // They also have ops for one sample, such as nms. Their results get the batch as dim 0.
  bool runs_without_batch_dim(const Candidates& candidates) {
    if (is_atens()) {
      return false;
    }
    for (const auto& [operand, dim] : candidates) {
      calls_.divide(operand, std::nullopt);
    }
    calls_.drop_batch_dims();
    try {
      const at::NoGradGuard no_grad;
      positions_.assign(tensors_in(calls_.run({sample_}, {.shared = spare_copy})).size(), kFirst);
    } catch (const std::exception&) {
      return false;
    }
    return drops_batch_dim_ = true;
  }

  Candidates operands_of_batch_size() const {
    Candidates found;
    for (size_t k = 0; k < calls_.operands().size(); ++k) {
      const Tensor& given = calls_.operands()[k].given;
      const int64_t dim = given.dim() == model_->given.dim() ? model_->position.dim() : 0;
      if (!is_jagged(given) && given.layout() == at::kStrided && given.dim() > 0 &&
          given.size(dim) == calls_.batch() && found.size() < kMostCandidates) {
        found.emplace_back(k, dim);
      }
    }
    return found;
  }

  // The sample at both ends, and between them its mirror image: other data that is just as valid.
  Tensors run_three() const {
    const auto mirrored = [](const Operand&, const Tensor& piece, size_t place) {
      Dims all(piece.dim());
      std::iota(all.begin(), all.end(), 0);
      return place == 1 && is_inexact(piece) ? piece.flip(all) : piece;
    };
    const Dims three(3, sample_);
    try {
      return tensors_in(calls_.run(three, {.piece = mirrored, .shared = spare_copy}));
    } catch (const std::exception&) {
      return tensors_in(calls_.run(three, {.shared = spare_copy}));
    }
  }

  bool is_random(const Tensors& alone) const {
    const Tensors again = tensors_in(calls_.run({sample_}, {.shared = spare_copy}));
    return call_.op().hasTag(at::Tag::nondeterministic_seeded) ||
           !std::ranges::equal(again, alone, agree);
  }

  bool find_positions(const Tensors& alone) {
    positions_.assign(alone.size(), std::nullopt);
    const Tensors three = run_three();
    if (three.size() != alone.size()) {
      return false;
    }
    bool same_values = true;
    for (size_t k = 0; k < alone.size(); ++k) {
      const at::IntArrayRef sizes = alone[k].sizes();
      if (alone[k].numel() == 0 && sizes == three[k].sizes()) {
        continue;
      }
      const int64_t dim = std::ranges::mismatch(sizes, three[k].sizes()).in1 - sizes.begin();
      if (dim >= std::min(alone[k].dim(), three[k].dim()) || three[k].size(dim) != 3 ||
          three[k].narrow(dim, 0, 1).sizes() != sizes ||
          (alone[k].dim() <= model_->given.dim() && names_batch_dim())) {
        return false;
      }
      positions_[k] = BatchPosition::at(dim);
      same_values = same_values && agree(three[k].narrow(dim, 0, 1), alone[k]) &&
                    agree(three[k].narrow(dim, 2, 1), alone[k]);
    }
    return std::ranges::any_of(positions_, [](const auto& at) { return at.has_value(); }) &&
           (same_values || is_random(alone));
  }

  bool names_batch_dim() const {
    const int64_t rank = model_->given.dim();
    for (size_t i = 0; const c10::Argument& argument : call_.schema().arguments()) {
      const IValue& value = call_.arguments()[i++];
      // As in tensordot, an argument may name the dims of another operand.
      const bool is_anothers = std::ranges::any_of(calls_.operands(), [&](const Operand& operand) {
        return &operand != model_ && argument.name().ends_with(c10::str("_", operand.argument));
      });
      if (argument.name().starts_with("dim") && !is_anothers &&
          (value.isInt() || value.isIntList())) {
        for (const int64_t d : value.isInt() ? Dims{value.toInt()} : value.toDimVector()) {
          if (model_->position.is_at(d < 0 ? d + rank : d)) {
            return true;
          }
        }
      }
    }
    return false;
  }

  Tensor without_batch(const Tensor& result, size_t index) const {
    const auto& position = positions_[index];
    if (!position || drops_batch_dim_) {
      return result;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(result.dim() > position->dim() && result.size(position->dim()) == 1,
                                call_.name(), ": expected a batch of one in dim ", position->dim(),
                                " of each sequence's result, but got shape ", result.sizes());
    return result.squeeze(position->dim());
  }

  void check_piece(const Tensor& piece, const Tensor& first, int64_t sequence) const {
    TORCH_CHECK_NOT_IMPLEMENTED(piece.layout() == at::kStrided && !piece.is_nested() &&
                                    !piece.is_quantized() && piece.dim() == first.dim() &&
                                    piece.dtype() == first.dtype(),
                                call_.name(), ": every sequence must give a plain ", first.dtype(),
                                " tensor of ", first.dim(), " dims, but sequence ", sequence,
                                " gives a ", piece.toString(), " of ", piece.dim());
  }

  bool aliases_operand(const Tensor& result) const {
    return std::ranges::any_of(calls_.operands(), [&](const Operand& operand) {
      return is_jagged(operand.given) && shares_memory(result, operand.pieces[0]);
    });
  }

  // The results for a longer copy of the sample, or none if the op refuses that. Integers could be
  // indices that no longer fit, so they are not tried.
  const Tensors& grown_results() {
    const auto longer = [](int64_t length) { return 2 * length + 32; };
    const auto repeated = [&](const Operand& operand, Tensor piece, size_t) {
      TORCH_CHECK(!is_jagged(operand.given) || is_inexact(piece));
      for (const int64_t d : operand.ragged_dims()) {
        const int64_t length = piece.size(d);
        piece = piece.index_select(d, iota(longer(length), piece.device()).remainder(length));
      }
      return piece;
    };
    if (!grown_) {
      const at::NoGradGuard no_grad;
      try {
        grown_ = tensors_in(calls_.run({sample_}, {repeated, spare_copy, longer}));
      } catch (const std::exception&) {
        grown_.emplace();
      }
    }
    return *grown_;
  }

  // A dim is ragged if it depends on the lengths, even where the sequences happen to agree in it.
  Dims ragged_dims(const Tensors& pieces, size_t index) {
    const Tensor& own = pieces[sample_];
    Dims dims, others;
    for (int64_t d = 0; d < own.dim(); ++d) {
      const auto differs = [&](const Tensor& piece) { return piece.size(d) != own.size(d); };
      (std::ranges::any_of(pieces, differs) ? dims : others).push_back(d);
    }
    const size_t most = calls_.most_ragged_dims();
    const size_t limit = std::max<size_t>(most, 2);
    if (others.empty() || dims.size() >= limit || (!dims.empty() && dims.size() >= most)) {
      return dims;
    }
    const Tensors& all = grown_results();
    const Tensor grown =
        all.size() == positions_.size() ? without_batch(all[index], index) : Tensor();
    const bool is_known = grown.defined() && grown.dim() == own.dim();
    for (const int64_t d : others) {
      if (is_known ? grown.size(d) != own.size(d) && dims.size() < limit
                   : calls_.follows_lengths(pieces, d) && dims.size() < most) {
        dims.push_back(d);
      }
    }
    return dims;
  }

  Call& call_;
  SequenceCalls calls_;
  const Operand* model_ = nullptr; // the first operand that shows its batch dim
  int64_t sample_ = 0;
  bool drops_batch_dim_ = false;
  Positions positions_;
  std::optional<Tensors> grown_;
};

} // namespace

bool may_fall_back(const c10::FunctionSchema& schema) {
  const auto is_aliased = [](const c10::Argument& value) { return value.alias_info() != nullptr; };
  const auto holds_tensors = [](const c10::Argument& value) {
    const auto inner = value.type()->containedTypes();
    return *(inner.empty() ? value.type() : inner[0]) == *c10::TensorType::get();
  };
  return std::ranges::none_of(schema.arguments(), is_aliased) && !schema.returns().empty() &&
         std::ranges::all_of(schema.returns(), holds_tensors);
}

Results fall_back(Call& call, const std::optional<std::string>& refusal) {
  bool is_shown = false;
  call.for_each_tensor([&](const Tensor& x) { is_shown = is_shown || shows_batch(x); });
  if (!is_shown) {
    return run_each_alone(call, refusal.has_value());
  }
  std::optional<Fallback> fallback;
  try {
    TORCH_CHECK_NOT_IMPLEMENTED(
        fallback.emplace(call).passes_trial(), call.op().operator_name(),
        " has no rule for jagged tensors, and cannot run on each sequence because it works across "
        "the batch dim. For the real rows as a dense tensor, write x.contiguous().values()");
  } catch (const std::exception&) {
    TORCH_CHECK_NOT_IMPLEMENTED(!refusal, *refusal);
    throw;
  }
  warn_of_loop(call, refusal.has_value(),
               fallback->drops_batch_dim() ? " without a batch dim" : "");
  return fallback->run();
}

} // namespace jagged
