// Each limit of the tuned CUDA kernels, from both sides.
#include "ops/jagged/routes.h"

#include <gtest/gtest.h>

namespace jagged {
namespace {

struct AttentionCase {
  const char* name;
  void (*change)(AttentionFacts&);
  bool flash, efficient;
};

void set_sizes(AttentionFacts& call, int64_t size) {
  call.head_size = call.value_size = size;
}

constexpr std::array kAttention{
    AttentionCase{"the usual call", [](auto&) {}, true, true},
    AttentionCase{"float16", [](auto& c) { c.dtype = c10::kHalf; }, true, true},
    AttentionCase{"float32", [](auto& c) { c.dtype = c10::kFloat; }, false, true},
    AttentionCase{"float64", [](auto& c) { c.dtype = c10::kDouble; }, false, false},
    AttentionCase{"Turing", [](auto& c) { c.capability = 75; }, false, false},
    AttentionCase{"a GPU newer than torch", [](auto& c) { c.capability = 130; }, false, false},
    AttentionCase{"heads of 8 bytes", [](auto& c) { set_sizes(c, 4); }, false, false},
    AttentionCase{"heads of 16 bytes", [](auto& c) { set_sizes(c, 8); }, true, true},
    AttentionCase{"heads of 256", [](auto& c) { set_sizes(c, 256); }, true, true},
    AttentionCase{"heads of 264", [](auto& c) { set_sizes(c, 264); }, false, true},
    AttentionCase{"heads of 256 on sm_86", [](auto& c) { set_sizes(c, 256), c.capability = 86; },
                  false, true},
    AttentionCase{"narrower values", [](auto& c) { c.value_size = 32; }, false, true},
    AttentionCase{"grouped heads", [](auto& c) { c.keys.heads = 2; }, true, false},
    AttentionCase{"a mask", [](auto& c) { c.has_mask = true; }, false, false},
    AttentionCase{"dropout", [](auto& c) { c.dropout = 0.1; }, true, false},
    AttentionCase{"dropping all", [](auto& c) { c.dropout = 1; }, false, false},
    AttentionCase{"a scale of 0", [](auto& c) { c.scale = 0; }, false, false},
    AttentionCase{"causal from the start", [](auto& c) { c.right = 0; }, false, true},
    AttentionCase{"causal from the end", [](auto& c) { c.right = 0, c.align_end = true; }, true,
                  false},
    AttentionCase{"causal on itself", [](auto& c) { c.right = 0, c.same_lengths = true; }, true,
                  true},
    AttentionCase{"a window on itself", [](auto& c) { c.left = 9, c.same_lengths = true; }, true,
                  false},
    AttentionCase{"a window from the start", [](auto& c) { c.right = 9; }, false, false},
    AttentionCase{"no queries in a sequence", [](auto& c) { c.queries.shortest = 0; }, true, false},
    AttentionCase{"no keys in a sequence", [](auto& c) { c.keys.shortest = 0; }, true, false},
    AttentionCase{"no keys at all", [](auto& c) { c.keys.rows = 0; }, false, false},
    AttentionCase{"2^31 elements", [](auto& c) { c.keys.rows = 1 << 22; }, false, false},
    AttentionCase{"fewer", [](auto& c) { c.keys.rows = (1 << 22) - 1; }, true, true},
    AttentionCase{"65,535 sequences", [](auto& c) { c.batch = 65535, c.needs_gradient = false; },
                  true, true},
    AttentionCase{"65,536 sequences", [](auto& c) { c.batch = 65536, c.needs_gradient = false; },
                  false, false},
    AttentionCase{"one long sequence", [](auto& c) { c.queries.longest = 9000; }, true, false},
    AttentionCase{"many tiny sequences", [](auto& c) { c.batch = 5000; }, false, false},
};

TEST(Routes, Attention) {
  for (const AttentionCase& c : kAttention) {
    AttentionFacts call{90, c10::kBFloat16, 64, {10000, 8, 1, 500}, {10000, 8, 1, 500}, 64, 64};
    call.needs_gradient = true;
    c.change(call);
    EXPECT_EQ(flash_attention_fits(call), c.flash) << c.name;
    EXPECT_EQ(efficient_attention_fits(call), c.efficient) << c.name;
  }
}

TEST(Routes, GroupedGemm) {
  EXPECT_TRUE(grouped_gemm_fits({90, c10::kBFloat16, 1023, 5000, 8, 64}));
  EXPECT_TRUE(grouped_gemm_fits({100, c10::kBFloat16, 1, 5000, 8, 64}));
  EXPECT_FALSE(grouped_gemm_fits({80, c10::kBFloat16, 9, 5000, 8, 64}));
  EXPECT_FALSE(grouped_gemm_fits({120, c10::kBFloat16, 9, 5000, 8, 64}));
  EXPECT_FALSE(grouped_gemm_fits({90, c10::kHalf, 9, 5000, 8, 64}));
  EXPECT_FALSE(grouped_gemm_fits({90, c10::kBFloat16, 1024, 5000, 8, 64}));
  EXPECT_FALSE(grouped_gemm_fits({90, c10::kBFloat16, 9, 0, 8, 64}));
  EXPECT_FALSE(grouped_gemm_fits({90, c10::kBFloat16, 9, 5000, 12, 64}));
  EXPECT_FALSE(grouped_gemm_fits({90, c10::kBFloat16, 9, 5000, 8, 1}));
  EXPECT_FALSE(grouped_gemm_fits({90, c10::kBFloat16, 9, 1 << 25, 8, 64}));
}

TEST(Routes, Sort) {
  EXPECT_TRUE(sort_fits((1 << 30) - 1, 5, 2));
  EXPECT_FALSE(sort_fits(1 << 30, 5, 2));
  EXPECT_FALSE(sort_fits(5, 1 << 30, 2));
}

} // namespace
} // namespace jagged
