// The gradients of attention's biases, gathered from tiles of dS, the gradients of the scores.
#pragma once

#include "kernels/cpu/simd/attention_scores.h"

#include <vector>

namespace jagged::kernels::cpu::CPU_CAPABILITY {

// The backward pass splits a long sequence into tasks of so many queries, or keys.
constexpr int64_t kPart = 4 * kKeyBlock;
static_assert(kPart % kQueryBlock == 0);

// Threads share one of these, but no two add to the same number. All sequences add to
// relative_bias, so each part of each has sums of its own, and finish() adds those up in order.
template <class T>
class BiasGradients {
  using A = Acc<T>;

 public:
  BiasGradients(const Attention& problem, const AttentionGradients& gradients)
      : problem_(problem),
        wanted_(gradients.tables),
        pair_offsets_(gradients.pair_offsets != nullptr ? gradients.pair_offsets
                                                        : problem.pair_offsets) {
    int64_t size = 0;
    for (int64_t i = 0; wanted_.relative_bias && i < problem.batch; ++i) {
      const Sequence<T> sequence(problem, i);
      const VectorScore<A> score = sequence.score_of(0);
      first_parts_.push_back(std::ssize(parts_));
      for_each_block({0, sequence.queries}, kPart, [&](Range query) {
        const int64_t diagonal = sequence.diagonal();
        const Range entries{score.relative_entry(1 - query.end - diagonal),
                            score.relative_entry(sequence.keys - query.begin - diagonal) + 1};
        parts_.push_back({entries, size});
        size += entries.size() * problem.heads;
      });
    }
    sums_.resize(size);
  }

  // For the task that owns the tile's queries.
  void add_for_queries(const Sequence<T>& sequence, int64_t head, const ScoreTile<A>& dS) {
    if (wanted_.pair_bias) {
      const Tile<A> pairs{wanted_.pair_bias.template row<A>(head) + pair_offsets_[sequence.index],
                          sequence.keys};
      transpose<false, A>(dS.key.size(), dS.query.size(), dS.values,
                          pairs.from(dS.query.begin, dS.key.begin));
    }
    if (wanted_.relative_bias) {
      typename ScoreTile<A>::Strip strip{};
      dS.along(strip, [](const A* cell, A* sum) { store(sum, fetch(sum) + fetch(cell)); });
      const Part& part = parts_[first_parts_[sequence.index] + dS.query.begin / kPart];
      const VectorScore<A> score = sequence.score_of(head);
      for (int64_t i = 0; i < dS.strip_size(); ++i) {
        sum_of(part, head, score.relative_entry(dS.strip_distance(i))) += strip[i];
      }
    }
  }

  // For the task that owns its keys.
  void add_for_keys(const Sequence<T>& sequence, int64_t head, const ScoreTile<A>& dS) const {
    for (int64_t k = 0; wanted_.key_bias && k < dS.key.size(); ++k) {
      Vec<A> sum(0);
      for (int64_t q = 0; q < dS.query.size(); q += kLanes<A>) {
        sum = sum + fetch(dS.values.row(k) + q);
      }
      wanted_.key_bias.template row<A>(head)[sequence.first_key + dS.key.begin + k] +=
          at::vec::vec_reduce_all<A>(std::plus{}, sum);
    }
  }

  void finish() {
    std::vector<double> totals;
    for (int64_t head = 0; wanted_.relative_bias && head < problem_.heads; ++head) {
      totals.assign(wanted_.relative_bias.size, 0);
      for (const Part& part : parts_) {
        for (int64_t entry = part.entries.begin; entry < part.entries.end; ++entry) {
          totals[entry] += sum_of(part, head, entry);
        }
      }
      std::ranges::copy(totals, wanted_.relative_bias.template row<A>(head));
    }
  }

 private:
  struct Part {
    Range entries; // those of the table that its queries can reach
    int64_t first_sum;
  };

  A& sum_of(const Part& part, int64_t head, int64_t entry) {
    return sums_[part.first_sum + head * part.entries.size() + entry - part.entries.begin];
  }

  const Attention& problem_;
  const AttentionTables<HeadTable>& wanted_;
  const int64_t* pair_offsets_;
  std::vector<int64_t> first_parts_;
  std::vector<Part> parts_;
  std::vector<A> sums_;
};

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
