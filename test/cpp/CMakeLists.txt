include("${PROJECT_SOURCE_DIR}/third_party/googletest.cmake")

# The kernel tests are compiled once, and linked to plain and to sanitized kernels.
add_library(kernel_cases OBJECT streaming_test.cpp products_test.cpp)
target_compile_options(kernel_cases PRIVATE -O1)
target_link_libraries(kernel_cases PUBLIC GTest::gtest_main torch::cpu)

add_executable(kernel_tests ${jagged_kernels_OBJECTS})
target_link_libraries(kernel_tests PRIVATE kernel_cases)

if(NOT JAGGED_LINT)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_cpu_kernels(sanitized_kernels -O0 ${sanitize})
  add_executable(sanitized_kernel_tests ${sanitized_kernels_OBJECTS})
  target_link_libraries(sanitized_kernel_tests PRIVATE kernel_cases)
  target_link_options(sanitized_kernel_tests PRIVATE ${sanitize})
endif()

add_executable(tensor_tests tensor_test.cpp)
target_link_libraries(tensor_tests PRIVATE torch_jagged GTest::gtest_main)
