// Grouped matmul and attention.
#include "cases.h"

namespace jagged::test {
namespace {

using namespace kernels;

class Products : public testing::TestWithParam<size_t> {
 protected:
  void SetUp() override { at::manual_seed(0); }

  const Type& type = kTypes[GetParam()];
  const Kernels& kernel = kernels_under_test();
};

Matrices ragged(void* data, const Batch& batch, int64_t width) {
  return {data, batch.offsets(), width, 0, width, 1};
}

TEST_P(Products, RaggedRows) {
  const Batch batch{0, 1, 7, 8, 13, 200, 0, 5};
  for (const auto& [k, n] :
       {std::pair<int64_t, int64_t>{1, 1}, {37, 1}, {3, 5}, {16, 64}, {140, 77}, {0, 4}}) {
    for (const bool transposed : {false, true}) {
      const Tensor a = type.random({batch.total(), k});
      const Tensor b =
          transposed ? type.random({batch.size(), n, k}).mT() : type.random({batch.size(), k, n});
      const Tensor got = run({batch.total(), n}, type.aten, [&, k = k, n = n](void* out) {
        kernel.matmul({type.kernel,
                       batch.size(),
                       1,
                       batch.extent(),
                       {nullptr, n},
                       {nullptr, k},
                       ragged(a.data_ptr(), batch, k),
                       {b.data_ptr(), nullptr, k * n, 0, b.stride(1), b.stride(2)},
                       ragged(out, batch, n)});
      });
      EXPECT_TRUE(close(
          got, batch.each([&](int64_t i) { return batch.part(a, i).mm(b[i].to(at::kDouble)); }),
          type.tolerance))
          << k << " by " << n;
    }
  }
}

TEST_P(Products, RaggedDepth) {
  const Batch batch{0, 1, 7, 1100, 300, 0};
  constexpr int64_t kM = 21;
  constexpr int64_t kN = 80;
  const Tensor a = type.random({batch.total(), kM});
  const Tensor b = type.random({batch.total(), kN});
  const Tensor got = run({batch.size() * kM, kN}, type.aten, [&](void* out) {
    kernel.matmul({type.kernel,
                   batch.size(),
                   1,
                   {nullptr, kM},
                   {nullptr, kN},
                   batch.extent(),
                   {a.data_ptr(), batch.offsets(), kM, 0, 1, kM},
                   ragged(b.data_ptr(), batch, kN),
                   {out, nullptr, kM * kN, 0, kN, 1}});
  });
  EXPECT_TRUE(
      close(got, batch.each([&](int64_t i) { return batch.part(a, i).t().mm(batch.part(b, i)); }),
            type.tolerance));
}

TEST_P(Products, TwoRaggedDims) {
  const Batch down{3, 0, 70, 2, 5};
  const Batch across{4, 9, 66, 600, 0};
  const Batch cells{12, 0, 4620, 1200, 0};
  constexpr int64_t kWidth = 19;
  const Tensor a = type.random({down.total(), kWidth});
  const Tensor b = type.random({across.total(), kWidth});
  const auto pairs = [&](void* data) {
    return Matrices{data, cells.offsets(), 1, 0, Matrices::kRagged, 1};
  };
  const Tensor scores = run({cells.total()}, type.aten, [&](void* out) {
    kernel.matmul({type.kernel,
                   down.size(),
                   1,
                   down.extent(),
                   across.extent(),
                   {nullptr, kWidth},
                   ragged(a.data_ptr(), down, kWidth),
                   {b.data_ptr(), across.offsets(), kWidth, 0, 1, kWidth},
                   pairs(out),
                   cells.total()});
  });
  EXPECT_TRUE(close(scores, down.each([&](int64_t i) {
    return down.part(a, i).mm(across.part(b, i).t()).flatten();
  }),
                    type.tolerance));
  const Tensor mixed = run(a.sizes(), type.aten, [&](void* out) {
    kernel.matmul({type.kernel,
                   down.size(),
                   1,
                   down.extent(),
                   {nullptr, kWidth},
                   across.extent(),
                   pairs(scores.data_ptr()),
                   ragged(b.data_ptr(), across, kWidth),
                   ragged(out, down, kWidth),
                   cells.total()});
  });
  EXPECT_TRUE(close(mixed, down.each([&](int64_t i) {
    return cells.part(scores, i)
        .view({down.extent().of(i), across.extent().of(i)})
        .mm(across.part(b, i));
  }),
                    type.tolerance));
}

struct AttentionCase {
  Batch queries, keys;
  int64_t heads, key_heads, size, value_size;
  int64_t left = Attention::kUnbounded, right = Attention::kUnbounded;
  bool align_end = false;
};

// (rows, heads, features) each
Tensor dense_attention(const AttentionCase& c, const Tensor& q, const Tensor& k, const Tensor& v,
                       const Tensor& bias) {
  const auto by_head = [&](const Tensor& t) {
    return t.repeat_interleave(c.heads / t.size(1), 1).transpose(0, 1);
  };
  const Tensor ahead = at::arange(k.size(0)) - at::arange(q.size(0)).unsqueeze(1) -
                       (c.align_end ? k.size(0) - q.size(0) : 0);
  const Tensor seen = (ahead >= -c.left) & (ahead <= c.right);
  const Tensor weights = (by_head(q).bmm(by_head(k).mT()) * 0.25 + bias).exp() * seen;
  return (weights / weights.sum(-1, true).clamp_min(1e-100)).bmm(by_head(v)).transpose(0, 1);
}

TEST_P(Products, Attention) {
  const Batch mixed{0, 1, 5, 17, 49, 110, 3, 0};
  const Batch other{4, 0, 9, 100, 2, 110, 1, 0};
  const Batch skewed{2, 400}; // so large a share that backward splits it
  const std::vector<AttentionCase> cases{{mixed, mixed, 2, 2, 16, 16},
                                         {mixed, other, 4, 2, 5, 19},
                                         {mixed, other, 1, 1, 32, 8, Attention::kUnbounded, 0},
                                         {other, mixed, 2, 1, 8, 8, 20, 3, true},
                                         {Batch{3, 35}, Batch{40, 2}, 1, 1, 136, 130},
                                         {skewed, skewed, 1, 1, 8, 8, 250, 0}};
  for (const AttentionCase& c : cases) {
    const std::array inputs{type.random({c.queries.total(), c.heads, c.size}),
                            type.random({c.keys.total(), c.key_heads, c.size}),
                            type.random({c.keys.total(), c.key_heads, c.value_size})};
    const Tensor bias = at::randn({c.keys.total()}, type.wide());
    const Tensor grad = type.random({c.queries.total(), c.heads, c.value_size});
    const Tensor logsumexp = at::empty({c.queries.total(), c.heads}, type.wide());
    const auto heads = [](const Tensor& t) {
      return Heads{t.data_ptr(), t.stride(0), t.stride(1)};
    };
    kernels::Attention problem{type.kernel,
                               c.queries.size(),
                               c.queries.offsets(),
                               c.keys.offsets(),
                               c.queries.total(),
                               c.keys.total(),
                               c.heads,
                               c.key_heads,
                               c.size,
                               c.value_size,
                               heads(inputs[0]),
                               heads(inputs[1]),
                               heads(inputs[2]),
                               0.25,
                               c.left,
                               c.right,
                               c.align_end,
                               bias.data_ptr()};
    problem.logsumexp = logsumexp.data_ptr();
    const Tensor output = run(grad.sizes(), type.aten, [&](void* out) {
      problem.output = out;
      kernel.attention(problem);
    });
    const Tensor gradients =
        run({inputs[0].numel() + inputs[1].numel() + inputs[2].numel()}, type.aten, [&](void* out) {
          char* const query = static_cast<char*>(out);
          char* const key = query + inputs[0].nbytes();
          kernel.attention_backward(problem, {heads(grad), query, key, key + inputs[1].nbytes()});
        });

    std::array<Tensor, 3> leaves;
    std::ranges::transform(inputs, leaves.begin(), [](const Tensor& t) {
      return t.to(at::kDouble).clone().requires_grad_();
    });
    const Tensor want = c.queries.each([&](int64_t i) {
      return dense_attention(c, c.queries.part(leaves[0], i), c.keys.part(leaves[1], i),
                             c.keys.part(leaves[2], i), c.keys.part(bias, i));
    });
    want.backward(grad.to(at::kDouble));
    EXPECT_TRUE(close(output, want, type.tolerance));
    EXPECT_TRUE(close(gradients,
                      at::cat({leaves[0].grad().flatten(), leaves[1].grad().flatten(),
                               leaves[2].grad().flatten()}),
                      type.tolerance));
  }
}

INSTANTIATE_TEST_SUITE_P(All, Products, testing::Range<size_t>(0, kTypes.size()));

} // namespace
} // namespace jagged::test
