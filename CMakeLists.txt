cmake_minimum_required(VERSION 3.25)
project(torch_jagged LANGUAGES CXX)

option(JAGGED_TESTS "Define the GoogleTest programs, which are built on request" OFF)
option(JAGGED_LINT "Only list each source once, for clang-tidy" OFF)

set(CMAKE_DISABLE_PRECOMPILE_HEADERS ${JAGGED_LINT})
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-DNDEBUG") # Each target chooses its optimisation level.
add_compile_options(-Wall -Wextra -Wno-psabi -Wno-missing-field-initializers -fno-semantic-interposition)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT JAGGED_LINT)
  # The warnings are false alarms inside torch's headers. Copy loops must not become memcpy calls.
  add_compile_options(-Wno-maybe-uninitialized -Wno-uninitialized -fno-tree-loop-distribute-patterns)
endif()
include_directories(csrc)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(third_party/torch.cmake)
include(csrc/kernels/cpu/kernels.cmake)

add_cpu_kernels(jagged_kernels -O3)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/ops/*.cpp)
# Static objects are made in link order, and the registry reads the rule tables.
list(FILTER sources EXCLUDE REGEX "/registry.cpp$")
add_library(torch_jagged SHARED ${sources} csrc/ops/aten/registry.cpp ${jagged_kernels_OBJECTS})
target_compile_options(torch_jagged PRIVATE -O2)
target_precompile_headers(torch_jagged PRIVATE csrc/core/torch.h)
target_link_libraries(torch_jagged PUBLIC torch::cpu)
target_link_options(torch_jagged PRIVATE LINKER:--no-undefined)

Python_add_library(_C MODULE csrc/python/module.cpp csrc/python/varargs.cpp)
target_compile_options(_C PRIVATE -O1 -fvisibility=hidden)
target_link_libraries(_C PRIVATE torch_jagged torch::python)

# Python has loaded torch's libraries by the time it loads these.
set_target_properties(torch_jagged _C PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")
install(TARGETS torch_jagged _C LIBRARY DESTINATION torch_jagged)

if(JAGGED_TESTS)
  add_subdirectory(test/cpp EXCLUDE_FROM_ALL)
endif()
