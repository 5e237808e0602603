include("${PROJECT_SOURCE_DIR}/third_party/googletest.cmake")

set(JAGGED_SANITIZE -fsanitize=address,undefined -fno-sanitize-recover=all)

# The kernel tests are compiled once, and linked to plain, sanitized and emulated kernels.
add_library(kernel_cases OBJECT streaming_test.cpp products_test.cpp attention_test.cpp)
target_compile_options(kernel_cases PRIVATE -O1)
target_include_directories(kernel_cases PUBLIC .)
target_link_libraries(kernel_cases PUBLIC GTest::gtest_main torch::cpu)

add_library(cpu_cases OBJECT on_cpu.cpp linear_test.cpp team_test.cpp)
target_compile_options(cpu_cases PRIVATE -O1)
target_link_libraries(cpu_cases PRIVATE GTest::gtest_main torch::headers)

add_executable(kernel_tests $<TARGET_OBJECTS:cpu_cases> ${jagged_kernels_OBJECTS})
target_link_libraries(kernel_tests PRIVATE kernel_cases)

if(JAGGED_LINT)
  add_library(example OBJECT "${PROJECT_SOURCE_DIR}/examples/cpp/pooling.cpp"
                             "${PROJECT_SOURCE_DIR}/examples/aot_inductor/run.cpp")
  target_include_directories(example PRIVATE "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(example SYSTEM PRIVATE "${TORCH_ROOT}/include/torch/csrc/api/include")
  target_link_libraries(example PRIVATE torch::headers)
else()
  add_cpu_kernels(sanitized_kernels -O0 ${JAGGED_SANITIZE} "-include${CMAKE_CURRENT_SOURCE_DIR}/unforced_inlining.h")
  add_executable(sanitized_kernel_tests $<TARGET_OBJECTS:cpu_cases> ${sanitized_kernels_OBJECTS})
  target_link_libraries(sanitized_kernel_tests PRIVATE kernel_cases)
  target_link_options(sanitized_kernel_tests PRIVATE ${JAGGED_SANITIZE})
endif()

add_executable(tensor_tests tensor_test.cpp rule_tables_test.cpp aten_eligibility_test.cpp)
target_link_libraries(tensor_tests PRIVATE torch_jagged GTest::gtest_main)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT APPLE)
  add_subdirectory(../emulator ../emulator)
endif()
