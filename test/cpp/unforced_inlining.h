// Goes ahead of the sanitized kernels, which compile slowly with inlining forced.
#pragma once

#include <c10/macros/Macros.h>

#undef C10_ALWAYS_INLINE
#undef C10_ALWAYS_INLINE_ATTRIBUTE
#define C10_ALWAYS_INLINE inline
#define C10_ALWAYS_INLINE_ATTRIBUTE
