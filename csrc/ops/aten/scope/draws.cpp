#include "ops/aten/scope/draws.h"

#include "core/layout/host_vector.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/each_alone.h"
#include "ops/aten/helpers/select_sequences.h"

#include <ATen/CPUGeneratorImpl.h>

namespace jagged {
namespace {

// A generator that has drawn nothing since it was seeded does not read its position, which is 0.
// So a run can set that to 1, and then tell a later seeding from an earlier one, of any seed.
// Returns whether the generator was so fresh and at position `from`.
bool move_if_fresh(uint32_t from, uint32_t to) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  auto* impl = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = impl->engine();
  at::mt19937_data_pod state = engine.data();
  if (state.left_ != 1 || state.next_ != from) {
    return false;
  }
  state.next_ = to;
  engine.set_data(state);
  impl->set_engine(engine);
  return true;
}

at::Generator seeded(uint64_t seed, at::Device device) {
  if (device.is_cpu() || device.is_meta() || device.is_privateuseone()) {
    return at::detail::createCPUGenerator(seed);
  }
  at::Generator shared = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(shared.mutex());
  at::Generator own = shared.clone();
  own.set_current_seed(seed);
  return own;
}

at::Device device_of(Call& call) {
  std::optional<at::Device> device = call.get<at::Device>("device");
  call.for_each_tensor([&](const Tensor& x) { device = device.value_or(x.device()); });
  return device.value_or(at::kCPU);
}

// The same call, of an overload that takes a generator, if the op has one.
std::optional<Call> taking_generator(Call& call) {
  if (call.find("generator") != nullptr) {
    return call;
  }
  const auto& given = call.schema().arguments();
  const std::string& own = call.schema().overload_name();
  for (const std::string& overload :
       {std::string("generator"), own + "_generator", std::string("low_generator_dtype")}) {
    const auto op = c10::Dispatcher::singleton().findSchema({call.schema().name(), overload});
    if (!op || op->schema().arguments().size() != given.size() + 1) {
      continue;
    }
    torch::jit::Stack arguments;
    for (const c10::Argument& argument : op->schema().arguments()) {
      const auto found = std::ranges::find(given, argument.name(), &c10::Argument::name);
      if (found != given.end() && *found->type() == *argument.type()) {
        arguments.push_back(call.arguments()[found - given.begin()]);
      } else if (argument.name() == "generator") {
        arguments.emplace_back();
      }
    }
    if (arguments.size() == given.size() + 1) {
      return Call(*op, std::move(arguments));
    }
  }
  return std::nullopt;
}

Jagged without_memory(const Tensor& x) {
  const Structure structure = structure_of(x).packed();
  const Tensor& values = impl_of(x).values();
  SymShape sizes = concat({}, values.sym_sizes());
  sizes[structure.dim - 1] = structure.raggedness->row_count();
  return {values.new_empty({}).expand_symint(sizes), structure};
}

} // namespace

Draws::Draws(int64_t batch)
    : batch_(batch),
      shared_(std::make_shared<Tape>()),
      replayed_(std::make_shared<decltype(replayed_)::element_type>()),
      has_marked_(move_if_fresh(0, 1)) {}

void Draws::finish() {
  own_.clear();
  if (std::exchange(has_marked_, false)) {
    move_if_fresh(1, 0);
  }
}

Draws Draws::part(std::vector<int64_t> rows) const {
  Draws draws(std::ssize(rows));
  draws.rows_ = std::make_shared<const std::vector<int64_t>>(std::move(rows));
  draws.own_ = own_;
  draws.shared_ = shared_;
  return draws;
}

Draws Draws::resumed() const {
  Draws draws;
  draws.batch_ = batch_;
  draws.rows_ = rows_;
  draws.shared_ = std::make_shared<Tape>();
  draws.replayed_ = replayed_;
  draws.is_resumed_ = true;
  return draws;
}

bool Draws::is_drawing(Call& call) {
  for (const char* flag : {"train", "training"}) {
    if (!call.get<bool>(flag).value_or(true)) {
      return false;
    }
  }
  const bool is_layer = call.find("train") != nullptr;
  return std::ranges::none_of(std::array{"dropout", "dropout_p", is_layer ? "p" : ""},
                              [&](const char* rate) { return call.get<double>(rate) == 0.0; });
}

bool Draws::is_shared(Call& call) {
  bool has_dims = false, has_tensor = false;
  call.for_each_tensor([&](const Tensor& x) {
    has_tensor = true;
    has_dims = has_dims || is_jagged(x) || x.dim() > 0;
  });
  if (const IValue* size = call.find("size")) {
    return size->toListRef().empty();
  }
  const auto is_parameter = [](const Tensor& x) {
    return !is_jagged(x) && x.requires_grad() && x.is_leaf();
  };
  return has_tensor && (!has_dims || (call.writes(0) && is_parameter(call.tensor())));
}

uint64_t Draws::take_number() {
  // Code that seeds the generator wants particular numbers, which only the loop gives.
  if (!is_resumed_ && move_if_fresh(0, 0)) {
    Scope::current()->refuse("it seeds the random generator");
  }
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

const Draws::Draw& Draws::next(Tape& tape, size_t& position, Jagged like) {
  const uint64_t number = take_number();
  if (const auto found = replayed_->find(number); is_resumed_ && found != replayed_->end()) {
    return *found->second;
  }
  if (position < tape.size()) {
    return *((*replayed_)[number] = tape[position++]);
  }
  ++position;
  return *tape.emplace_back(std::make_shared<const Draw>(Draw{number, rows_, std::move(like)}));
}

Tensor Draws::noise(const Tensor& like, Fill fill) {
  const Jagged own = without_memory(like);
  const Draw& draw = next(own_, own_position_, own);
  const auto made_like = [&](const Jagged& model) {
    const Tensor values = own.values.new_empty({}).expand_symint(model.values.sym_sizes());
    return wrap({fill(values, seeded(draw.seed, like.device())), model.structure});
  };
  if (draw.rows == rows_ || !draw.like.values.defined() ||
      draw.like.values.device() != like.device()) {
    return made_like(own);
  }
  std::vector<int64_t> places = *rows_;
  for (int64_t& row : places) {
    row = draw.rows ? std::ranges::lower_bound(*draw.rows, row) - draw.rows->begin() : row;
  }
  const Tensor all = made_like(draw.like);
  const Tensor taken =
      with_batch(take_sequences(with_batch(all, kFirst), host_vector(places)), position_of(all));
  // Code that draws from Python's own generator may take another way each time.
  return same_sizes(taken.sym_sizes(), like.sym_sizes()) ? taken : made_like(own);
}

Results Draws::draw_shared(Call& call) {
  std::optional<Call> seedable = taking_generator(call);
  if (!seedable || call.get<at::Generator>("generator") ||
      (call[0].isTensor() && call.tensor().dim() > 0)) {
    return call.run();
  }
  (*seedable)["generator"] = seeded(next(*shared_, shared_position_).seed, device_of(call));
  return seedable->finish();
}

Results Draws::draw_for_each(Call& call, Drawing kind, c10::function_ref<Results(Call&)> run) {
  if (call.get<at::Generator>("generator")) {
    Scope::current()->refuse("it draws from a generator of its own");
  }
  if (!call.arguments().empty() && call[0].isTensor() && !is_jagged(call[0])) {
    call[0] = for_each_sequence(call.tensor(), batch_);
  }
  if (kind == Drawing::Dropout) {
    const Tensor x = call.tensor();
    const double kept = 1 - call["p"].toDouble();
    TORCH_CHECK(kept >= 0 && kept <= 1, "dropout: p must be from 0 to 1, but got ", 1 - kept);
    const Tensor mask = noise(x, [&](const Tensor& like, const at::Generator& generator) {
      const Tensor drawn = at::empty_like(like).bernoulli_(kept, generator);
      return kept > 0 ? drawn.div_(kept) : drawn;
    });
    return call.writes(0) ? x.mul_(mask) : x * mask;
  }
  std::optional<Call> seedable = taking_generator(call);
  if (!seedable) {
    take_number(); // which stops code that has seeded the generator
    return run(call);
  }
  const bool has_out = call.schema().is_mutable() && !call.writes(0);
  if (kind == Drawing::Sample || has_out || call.has_ragged_size()) {
    const uint64_t seed = next(own_, own_position_).seed;
    return each_alone(*seedable, [&, device = device_of(call)](Call& dense, int64_t i) {
      dense["generator"] = seeded(seed + (rows_ ? (*rows_)[i] : i) * 0x9E3779B9ULL, device);
    });
  }
  if (IValue* layout = seedable->find("layout")) {
    *layout = IValue();
  }
  const bool is_sized = kind == Drawing::Sized;
  const Tensor like =
      is_sized
          ? for_each_sequence(
                at::empty({}, device_of(call)).expand_symint(call["size"].toSymIntVector()), batch_)
          : call.tensor();
  const Tensor drawn = noise(like, [&](const Tensor& values, const at::Generator& generator) {
    Call dense = *seedable;
    dense["generator"] = generator;
    if (is_sized) {
      dense["size"] = values.sym_sizes();
    } else {
      dense[0] = dense.writes(0) ? at::empty_like(values) : values;
    }
    return dense.finish().tensor();
  });
  return call.writes(0) ? like.copy_(drawn) : drawn;
}

} // namespace jagged
