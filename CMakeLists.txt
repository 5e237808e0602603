cmake_minimum_required(VERSION 3.25)
if(CMAKE_HOST_WIN32)
  message(FATAL_ERROR "torch_jagged does not build on Windows. Use Linux, macOS or WSL")
endif()
project(torch_jagged LANGUAGES CXX)

option(JAGGED_TESTS "Define the GoogleTest programs, which are built on request" OFF)
option(JAGGED_CUDA "Build the CUDA kernels, for the architectures in JAGGED_CUDA_FLAGS" OFF)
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
set(flags -Wall -Wextra -Wno-psabi -Wno-missing-field-initializers)
if(NOT APPLE)
  list(APPEND flags -fno-semantic-interposition -fno-plt)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT JAGGED_LINT)
  # The warnings are false alarms inside torch's headers. Copy loops must not become memcpy calls.
  list(APPEND flags -Wno-maybe-uninitialized -Wno-uninitialized -fno-tree-loop-distribute-patterns)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
include_directories(csrc)

if(NOT DEFINED TORCH_ROOT)
  set(JAGGED_PYTHON ON)
endif()
if(JAGGED_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
include(third_party/torch.cmake)
include(csrc/kernels/cpu/kernels.cmake)

add_cpu_kernels(jagged_kernels -O3)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/ops/aten/*.cpp csrc/ops/jagged/*.cpp
                                            csrc/plan/*.cpp)
add_library(torch_jagged SHARED ${sources} ${jagged_kernels_OBJECTS})
target_compile_options(torch_jagged PRIVATE -O2)
target_precompile_headers(torch_jagged PRIVATE csrc/core/torch.h)
if(JAGGED_LINT)
  # clang-tidy cannot make a precompiled header, but it makes and caches a module by itself.
  file(CONFIGURE OUTPUT torch.modulemap
       CONTENT "module torch_headers { header \"${PROJECT_SOURCE_DIR}/csrc/core/torch.h\" export * }\n")
  target_compile_options(torch_jagged PRIVATE -fmodules -fno-implicit-module-maps
    "-fmodule-map-file=${PROJECT_BINARY_DIR}/torch.modulemap" "-fmodules-cache-path=${PROJECT_BINARY_DIR}/modules")
endif()
set_source_files_properties(csrc/core/tracing/transforms.cpp csrc/ops/jagged/mapping.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/third_party/declarations")
target_link_libraries(torch_jagged PUBLIC torch::cpu)
if(APPLE) # whose linker allows no undefined symbol anyway
  set(own_folder @loader_path)
else()
  set(own_folder $ORIGIN)
  target_link_options(torch_jagged PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic-functions)
endif()

# Python has loaded torch's libraries by the time it loads these.
function(install_library target)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${own_folder};${own_folder}/../torch/lib")
  install(TARGETS ${target} LIBRARY DESTINATION torch_jagged)
endfunction()
install_library(torch_jagged)

if(JAGGED_PYTHON)
  file(GLOB bindings CONFIGURE_DEPENDS csrc/python/*.cpp)
  Python_add_library(_C MODULE ${bindings})
  target_compile_options(_C PRIVATE -O1 -fvisibility=hidden)
  if(NOT JAGGED_LINT) # Each of these files would spend most of its time on the same headers.
    set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
  target_link_libraries(_C PRIVATE torch_jagged torch::python)
  install_library(_C)
endif()

# A library of its own, which adds to the first when it is loaded.
if(JAGGED_CUDA)
  include(third_party/cuda.cmake)
  if(NOT JAGGED_LINT)
    file(GLOB cuda_kernels CONFIGURE_DEPENDS csrc/kernels/cuda/*.cu)
  endif()
  add_library(torch_jagged_cuda SHARED csrc/ops/cuda/runtime.cpp ${cuda_kernels})
  target_compile_options(torch_jagged_cuda PRIVATE -O2
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Werror=cross-execution-space-call;${JAGGED_CUDA_FLAGS}>")
  target_link_libraries(torch_jagged_cuda PRIVATE torch_jagged torch::cuda)
  target_link_options(torch_jagged_cuda PRIVATE $<HOST_LINK:LINKER:--no-undefined>)
  if("$ENV{JAGGED_NO_SPILLS}")
    set_source_files_properties(${cuda_kernels} PROPERTIES COMPILE_OPTIONS
                                -Xptxas=--warn-on-spills,--warning-as-error)
  endif()
  install_library(torch_jagged_cuda)
  set(cuda_version ${CUDAToolkit_VERSION_MAJOR})
endif()

file(CONFIGURE OUTPUT built_for.txt CONTENT "${TORCH_VERSION} ${cuda_version}\n")
configure_file(cmake/TorchJaggedConfig.cmake.in TorchJaggedConfig.cmake @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/built_for.txt" DESTINATION torch_jagged)
install(FILES "${PROJECT_BINARY_DIR}/TorchJaggedConfig.cmake" cmake/torch_version.cmake DESTINATION torch_jagged/cmake)
install(DIRECTORY include DESTINATION torch_jagged)

if(JAGGED_TESTS)
  add_subdirectory(test/cpp EXCLUDE_FROM_ALL)
endif()
