# add_cpu_kernels(name flags...) compiles the CPU kernels, those in simd/ once for each instruction
# set, and lists the object files in <name>_OBJECTS.
#
# The list runs from the narrowest instruction set to the widest, and must be linked in that order:
# of the copies of a shared inline function, the linker keeps the first.
set(JAGGED_CAPABILITIES DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND JAGGED_CAPABILITIES AVX2 AVX512)
  add_compile_definitions(JAGGED_X86)
endif()
if(JAGGED_LINT)
  list(GET JAGGED_CAPABILITIES -1 JAGGED_CAPABILITIES)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Both keep a product's 24 sums in registers: the loop that constructs them must be unrolled, and
  # the early scheduler would load all the inputs first.
  set(JAGGED_FLAGS_DEFAULT --param=max-completely-peel-times=32 -fno-schedule-insns)
endif()
set(JAGGED_FLAGS_AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
set(JAGGED_FLAGS_AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c -mtune=skylake-avx512)

function(add_cpu_kernels name)
  file(GLOB plain CONFIGURE_DEPENDS "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/*.cpp")
  file(GLOB simd CONFIGURE_DEPENDS "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/simd/*.cpp")
  # Without contraction, a result does not depend on which copy of a loop computed it.
  set(flags -fvisibility=hidden -ffp-contract=off -fno-math-errno ${ARGN})

  add_library(${name} OBJECT ${plain})
  target_compile_options(${name} PRIVATE $<$<NOT:$<BOOL:${JAGGED_LINT}>>:${TORCH_OPENMP_FLAGS}> ${flags})
  target_link_libraries(${name} PRIVATE torch::headers)
  set(objects $<TARGET_OBJECTS:${name}>)

  foreach(capability IN LISTS JAGGED_CAPABILITIES)
    set(target ${name}_${capability})
    add_library(${target} OBJECT ${simd})
    target_compile_definitions(${target} PRIVATE CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
    set(own_flags ${JAGGED_FLAGS_${capability}} ${flags})
    # Few x86 CPUs lack AVX2, and at -O3 their kernels are the slowest to compile.
    if(capability STREQUAL DEFAULT AND AVX2 IN_LIST JAGGED_CAPABILITIES)
      list(TRANSFORM own_flags REPLACE "^-O3$" -O2)
    endif()
    target_compile_options(${target} PRIVATE ${own_flags})
    target_link_libraries(${target} PRIVATE torch::headers)
    list(APPEND objects $<TARGET_OBJECTS:${target}>)
  endforeach()
  set(${name}_OBJECTS ${objects} PARENT_SCOPE)
endfunction()
