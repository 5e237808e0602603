// Random numbers in a scope.
//
// Each random op takes one number from torch's generator, as the seed of a generator of its own.
// A run keeps its seeds, and a part that starts again uses them in turn, so that its sequences draw
// what they drew before. torch's generator is never wound back, since other threads draw from it.
//
// A checkpoint does wind it back. So the number that an op takes also tells which seed it used.
#pragma once

#include "ops/aten/scope/op_facts.h"

namespace jagged {

class Draws {
 public:
  using Rows = std::shared_ptr<const std::vector<int64_t>>;

  // For a run that draws nothing through it.
  Draws() = default;
  // For a whole batch, for some of its sequences, and for a backward pass.
  explicit Draws(int64_t batch);
  Draws part(std::vector<int64_t> rows) const;
  Draws resumed() const;
  // Keeps only what a backward pass needs.
  void finish();

  // Whether this call of a random op draws anything. Dropout does not in eval mode.
  static bool is_drawing(Call& call);
  // Whether all sequences share what it draws: it has no dims, or it initialises a parameter.
  static bool is_shared(Call& call);

  Results draw_shared(Call& call);
  // `run` computes a call for each sequence, with torch's own generator.
  Results draw_for_each(Call& call, Drawing kind, c10::function_ref<Results(Call&)> run);

 private:
  struct Draw {
    uint64_t seed = 0;
    Rows rows;   // of the run that drew first, in ascending order
    Jagged like; // that run's noise, with no memory
  };
  using Tape = std::vector<std::shared_ptr<const Draw>>;
  // Fills a tensor in the shape of these values.
  using Fill = c10::function_ref<Tensor(const Tensor& like, const at::Generator&)>;

  uint64_t take_number();
  const Draw& next(Tape& tape, size_t& position, Jagged like = {});
  Tensor noise(const Tensor& like, Fill fill);

  int64_t batch_ = 0;
  Rows rows_; // null for a whole batch
  Tape own_;
  std::shared_ptr<Tape> shared_; // the draws with no dims, for all the runs of one call
  size_t own_position_ = 0, shared_position_ = 0;
  std::shared_ptr<std::unordered_map<uint64_t, std::shared_ptr<const Draw>>> replayed_;
  bool is_resumed_ = false;
  bool has_marked_ = false; // torch's generator, as seeded before the run began
};

} // namespace jagged
