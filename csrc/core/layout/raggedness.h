#pragma once

#include "core/layout/offsets.h"
#include "core/layout/per_stream.h"

namespace jagged {

class Raggedness;
using RaggednessPtr = std::shared_ptr<const Raggedness>;

// How the rows of some values divide into sequences. Immutable, and shared among tensors.
//
// It is packed when its offsets run from 0 to the last row. Otherwise it has holes: sequence i is
// lengths[i] rows from offsets[i] on. The factories trust their input and keep the tensors, so give
// them valid int64 vectors that nobody else can change.
class Raggedness : public std::enable_shared_from_this<Raggedness> {
 public:
  static RaggednessPtr from_offsets(Tensor offsets, std::optional<SymInt> rows = std::nullopt);
  static RaggednessPtr from_lengths(const Tensor& lengths,
                                    std::optional<SymInt> rows = std::nullopt);
  static RaggednessPtr with_holes(Tensor offsets, Tensor lengths, SymInt stored_rows,
                                  bool is_slice = false);
  static RaggednessPtr uniform(const SymInt& batch, const SymInt& length, at::Device device);

  Raggedness(Tensor offsets, Tensor lengths, std::optional<SymInt> rows, Tensor identity = {},
             bool is_slice = false);

  const Tensor& offsets() const { return offsets_; }
  const Tensor& lengths() const;
  // The lengths, on the host if possible, so that a check on them need not wait for a device.
  const Tensor& lengths_to_check() const { return opaque_ ? lengths() : facts().lengths; }
  Tensor starts() const { return starts_of(offsets_); }
  SymInt batch() const { return offsets_.sym_size(0) - 1; }
  at::Device device() const { return offsets_.device(); }
  // The rows of the values, holes included.
  const SymInt& row_count() const;
  SymInt longest() const;

  bool has_holes() const { return stated_lengths_.defined(); }
  // A slice, such as x[:, 1:], has holes that values() and offsets() leave out.
  bool is_slice() const { return is_slice_; }
  // The same lengths without holes.
  RaggednessPtr packed() const;
  RaggednessPtr scaled(const SymInt& factor) const;
  // The rows of `copies` such batches, one after another. This raggedness must be packed.
  RaggednessPtr tiled(const SymInt& copies) const;
  RaggednessPtr to(at::Device device) const;

  // In a list of lists, the sequences are the rows of their `groups`. They remember that when they
  // become a batch. If all those of a group have its length in `repeated`, they came from a box.
  const RaggednessPtr& groups() const { return groups_; }
  const RaggednessPtr& repeated() const { return repeated_; }
  RaggednessPtr in_groups(const RaggednessPtr& groups) const;
  RaggednessPtr for_each_row_of(const RaggednessPtr& groups,
                                std::optional<SymInt> rows = std::nullopt) const;
  // One sequence for each group, with the rows of all its members. Both must be packed.
  RaggednessPtr joined(const Raggedness& groups) const;

  // Whether the lengths are unknown until a traced graph runs. If so, facts() is not available.
  bool opaque() const { return opaque_; }
  // The tensor that identifies these lengths to a tracer.
  const Tensor& identity() const {
    return identity_.defined() ? identity_ : has_holes() ? stated_lengths_ : offsets_;
  }
  struct Facts {
    Tensor offsets, lengths; // on the host
    int64_t shortest = 0, longest = 0, hash = 0;
  };
  const Facts& facts() const;
  bool known_uniform(int64_t length) const;
  bool known_same_lengths(const Raggedness& other) const;

  void require_same_lengths(std::string_view op, const Raggedness& other) const;
  void require_length(std::string_view op, const SymInt& length, std::string_view reason) const;
  void require_at_least(std::string_view op, const SymInt& length,
                        Fault fault = Fault::Runtime) const;

  // These two need a packed raggedness. spread() repeats row i of (batch, ...) for each row of
  // sequence i, which gives (rows, ...). positions() is each row's index within its sequence.
  Tensor spread(const Tensor& per_sequence) const;
  Tensor positions() const;

  // compact() drops the holes along `dim` of the values. with_zero_holes() puts them back, as
  // zeros.
  Tensor compact(const Tensor& values, int64_t dim) const;
  Tensor with_zero_holes(const Tensor& packed_values, int64_t dim) const;
  // Where each real row lies in the values.
  Tensor stored_rows() const;

 private:
  Tensor offsets_;
  Tensor stated_lengths_;
  Tensor identity_;
  RaggednessPtr groups_, repeated_;
  bool opaque_, is_slice_;
  Lazy<SymInt> rows_;
  PerStream<Tensor> lengths_;
  PerStream<RaggednessPtr> packed_;
  Lazy<Facts> facts_;
};

} // namespace jagged
