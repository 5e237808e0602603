// Attention pooling over sequences of different lengths, forward and backward, with no Python.
#include <torch/types.h>
#include <torch_jagged/torch_jagged.h>

#include <iostream>

namespace {

// (batch, j, 8) -> (batch, 8)
torch::Tensor pool(const torch::Tensor& x, const torch::Tensor& query, int& hook_calls) {
  const torch::Tensor weights = torch::softmax(torch::matmul(x, query), 1);
  weights.register_hook(
      [&](const torch::Tensor& grad) { hook_calls += torch_jagged::is_jagged(grad); });
  return (weights * x).sum(1);
}

bool matches_the_loop() {
  const std::vector sequences{torch::randn({3, 8}), torch::randn({50, 8}), torch::randn({7, 8})};
  const torch::Tensor query = torch::randn({8, 1}, torch::requires_grad());
  const torch::Tensor twin = query.detach().clone().requires_grad_();
  int hook_calls = 0;

  const torch::Tensor x = torch_jagged::from_list(sequences);
  pool(x, query, hook_calls).square().sum().backward();
  for (const torch::Tensor& sequence : sequences) {
    pool(sequence.unsqueeze(0), twin, hook_calls).square().sum().backward();
  }

  std::cout << "offsets:\n" << torch_jagged::offsets(x) << "\ngradient:\n" << query.grad() << '\n';
  return hook_calls == 1 && query.grad().allclose(twin.grad(), 1e-3, 1e-4);
}

} // namespace

int main() try {
  torch::manual_seed(0);
  return matches_the_loop() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
