#include "ops/jagged/define.h"
#include "ops/jagged/reduce.h"
#include "ops/jagged/rows.h"
#include "ops/jagged/search/search.h"
#include "ops/jagged/search/sets.h"

namespace jagged {
namespace {

using prim::In;
using prim::Two;

// (documents, query rows): the position in each document of each row's best match.
constinit const prim::Primitive<Tensor(In queries, In documents, In query_offsets,
                                       In document_offsets)>
    kMatches{"_maxsim_matches"};
constinit const prim::Primitive<Two(In grad, In queries, In documents, In query_offsets,
                                    In document_offsets)>
    kBackward{"_maxsim_backward"};

// Calls body(first, end, their offsets) on runs of sequences that cost about a tile each.
void for_each_run(const Sequences& all, int64_t cost_of_row, int64_t cost_of_sequence,
                  c10::function_ref<void(int64_t, int64_t, const Tensor&)> body) {
  const auto bounds = all.host();
  for (int64_t first = 0, end = 1; first < all.count(); first = end++) {
    const auto cost = [&](int64_t to) {
      return (bounds[to] - bounds[first]) * cost_of_row + (to - first) * cost_of_sequence;
    };
    while (end < all.count() && cost(end + 1) <= kTileOfPairs) {
      ++end;
    }
    body(first, end, all.offsets().slice(0, first, end + 1) - bounds[first]);
  }
}

struct Problem {
  PointSets queries, documents;

  Problem(const Backend& backend, const char* op, In query_rows, In document_rows, In query_offsets,
          In document_offsets)
      : queries(backend, op, query_rows, query_offsets),
        documents(backend, op, document_rows, document_offsets) {
    documents.require_like("documents", queries);
  }

  // Fills the scores or, if `out` holds integers, the matches.
  void solve(const Tensor& out) const {
    const bool scores = out.is_floating_point();
    if (queries.has_kernel()) {
      return kernels::cpu::search_kernels().maxsim({kernel_dtype(queries.rows()), queries.width(),
                                                    queries.for_kernel(), documents.for_kernel(),
                                                    scores ? out.data_ptr() : nullptr,
                                                    scores ? nullptr : out.data_ptr<int64_t>()});
    }
    const c10::impl::ExcludeDispatchKeyGuard keeps_dtype(c10::autocast_dispatch_keyset);
    for_each_run(queries, kTileOfPairs / 1024, 0, [&](int64_t top, int64_t bottom, In own) {
      const int64_t begin = queries.host()[top], stop = queries.host()[bottom];
      const Tensor lanes = queries.rows().slice(0, begin, stop).t();
      for_each_run(documents, stop - begin, stop - begin, [&](int64_t first, int64_t end, In cut) {
        const Tensor products =
            documents.rows().slice(0, documents.host()[first], documents.host()[end]).mm(lanes);
        if (scores) {
          const Tensor best = prim::amax(products, cut, -std::numeric_limits<double>::infinity());
          out.slice(0, top, bottom).slice(1, first, end).copy_(prim::sum(best.t(), own, {}));
        } else {
          out.slice(0, first, end).slice(1, begin, stop).copy_(prim::argmax(products, cut, 0));
        }
      });
    });
  }
};

Tensor maxsim(const Backend& backend, In queries, In documents, In query_offsets,
              In document_offsets) {
  const Problem problem(backend, "jagged::maxsim", queries, documents, query_offsets,
                        document_offsets);
  const Tensor scores =
      at::empty_symint({problem.queries.batch(), problem.documents.batch()},
                       queries.options().dtype(at::toOpMathType(queries.scalar_type())));
  if (!is_complete(scores)) {
    problem.solve(scores);
  }
  return cast(scores, queries.scalar_type());
}

Tensor matches(const Backend& backend, In queries, In documents, In query_offsets,
               In document_offsets) {
  const Problem problem(backend, "jagged::_maxsim_matches", queries, documents, query_offsets,
                        document_offsets);
  Tensor positions = at::empty_symint({problem.documents.batch(), queries.sym_size(0)},
                                      queries.options().dtype(at::kLong));
  if (!is_complete(positions)) {
    problem.solve(positions);
  }
  return positions;
}

// It holds a row for each document and each row of the queries.
Two gradients_at_once(In grad, In queries, In documents, In query_offsets, In document_offsets) {
  const Tensor starts = starts_of(document_offsets).unsqueeze(1);
  const Tensor is_filled = lengths_of(document_offsets).unsqueeze(1) > 0;
  // An extra row stands for an empty document's match.
  const Tensor padded = at::constant_pad_nd(documents, {0, 0, 0, 1});
  const at::Scalar extra(documents.sym_size(0));
  const Tensor matched = (kMatches(queries, documents, query_offsets, document_offsets) + starts)
                             .where(is_filled, extra);
  const Tensor each = raggedness_over(query_offsets, queries)->spread(grad).t().where(is_filled, 0);
  // A score without a gradient must not pass on its NaN.
  const auto is_finite = [](In rows) { return (rows.detach() * 0).sum(1) == 0; };
  const Tensor counts = (each != 0) | (is_finite(padded).take(matched) & is_finite(queries));
  const Tensor rows = matched.where(counts, extra), weights = each.unsqueeze(2);
  const Tensor best = padded.index_select(0, rows.flatten()).unflatten_symint(0, rows.sym_sizes());
  return {(best * weights).sum(0),
          at::zeros_like(padded)
              .index_add(0, rows.flatten(), (weights * queries).flatten(0, 1))
              .slice(0, 0, -1)};
}

Two backward(const Backend& backend, In grad, In queries, In documents, In query_offsets,
             In document_offsets) {
  constexpr const char* kOp = "jagged::_maxsim_backward";
  const Problem problem(backend, kOp, queries, documents, query_offsets, document_offsets);
  check_matches(kOp, "grad", grad, {problem.queries.batch(), problem.documents.batch()}, queries);
  const at::ScalarType wide = at::toOpMathType(queries.scalar_type());
  const Tensor of_queries = new_like(queries, wide).zero_();
  const Tensor of_documents = new_like(documents).zero_();
  if (!is_complete(of_queries)) {
    const PointSets& all = problem.documents;
    for_each_run(all, all.width(), queries.numel(), [&](int64_t first, int64_t end, In offsets) {
      const auto part = [&](In rows) { return rows.slice(0, all.host()[first], all.host()[end]); };
      const auto [ours, theirs] =
          gradients_at_once(cast(grad.slice(1, first, end), wide), problem.queries.rows(),
                            part(all.rows()), problem.queries.offsets(), offsets);
      of_queries.add_(ours);
      part(of_documents).copy_(theirs);
    });
  }
  return {cast(of_queries, queries.scalar_type()), of_documents};
}

Gradients derivative(const Recorded& r) {
  const auto [of_queries, of_documents] = r.is_differentiated
                                              ? gradients_at_once(r.grad, r[0], r[1], r[2], r[3])
                                              : kBackward(r.grad, r[0], r[1], r[2], r[3]);
  return {of_queries, of_documents};
}

} // namespace

std::vector<Definition> maxsim_primitives() {
  const char* signature =
      "(Tensor queries, Tensor documents, Tensor query_offsets, Tensor document_offsets) -> Tensor";
  return {define(prim::maxsim, signature, maxsim,
                 {.compute = derivative, .keep = Keep::Inputs, .is_lazy = true}, Trait::MayWait),
          define(kMatches, signature, matches, {}, Trait::MayWait),
          define(kBackward,
                 "(Tensor grad, Tensor queries, Tensor documents, Tensor query_offsets, "
                 "Tensor document_offsets) -> (Tensor, Tensor)",
                 backward, {}, Trait::MayWait)};
}

} // namespace jagged
