# Registers each test file with CTest. Nothing is compiled.
cmake_minimum_required(VERSION 3.20)
project(primgrad NONE)
enable_testing()

find_program(PYTHON NAMES python3 python REQUIRED DOC "The interpreter that has the dev extra installed")
set(SLOWDOWN 1 CACHE STRING "Multiplies the time limits, for an interpreter that runs under an emulator")

# Each test is a process of its own. Without cached bytecode, each would spend seconds on its imports.
set(environment "PYTHONDONTWRITEBYTECODE=" "PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/bytecode")
# Idle BLAS threads would spin, on the core that another test is using.
list(APPEND environment "OPENBLAS_THREAD_TIMEOUT=4")

# A long file runs as several tests, so that each stays well inside its time limit.
set(shards_of_test_registry_sweep 8)
set(shards_of_test_random_pinns 2)
set(shards_of_test_registry_on_gpu 3)

# These also get the label "platform": their results can depend on the processor or its libraries.
set(platform_tests
  high_order/compiler/tiles/test_compiled_pinns
  high_order/compiler/tiles/test_feature_steps
  high_order/prim/
  high_order/test_registry_sweep
  legacy/autojac/test_aggregators
  legacy/compiler/cpu/
  legacy/ops/test_casts
  legacy/ops/test_forward_values
  legacy/optimizer/test_sparse_adagrad
  legacy/prim/
  legacy/storage/)
list(JOIN platform_tests "|" platform_pattern)

# A test is labelled with its suite and its folders: `ctest -L high_order`, `ctest -L optimizer`.
function(add_suite suite seconds)
  math(EXPR timeout "${seconds} * ${SLOWDOWN}")
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/tests" "tests/${suite}/test_*.py")
  foreach(file IN LISTS files)
    cmake_path(GET file PARENT_PATH folder)
    cmake_path(GET file STEM stem)
    string(REPLACE "/" ";" labels "${folder}")
    if(folder MATCHES "emulated_gpu")
      list(APPEND labels cuda)
    endif()
    if(file MATCHES "^(${platform_pattern})")
      list(APPEND labels platform)
    endif()
    set(count 1)
    if(DEFINED shards_of_${stem})
      set(count ${shards_of_${stem}})
    endif()
    foreach(shard RANGE 1 ${count})
      set(name "${folder}/${stem}")
      if(count GREATER 1)
        string(APPEND name "_${shard}")
      endif()
      add_test(
        NAME "${name}"
        COMMAND "${PYTHON}" -m pytest -q -p no:cacheprovider "tests/${file}" "--shard=${shard}/${count}"
        WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
      set_tests_properties("${name}" PROPERTIES LABELS "${labels}" TIMEOUT ${timeout} ENVIRONMENT "${environment}")
    endforeach()
  endforeach()
endfunction()

# The longest tests come first, so that no core waits for one at the end.
add_suite(cuda 300)
add_suite(high_order 90)
add_suite(legacy 300)

# Without a GPU these skip their cases for it, so they run once more on the emulated one.
add_test(
  NAME cuda/high_order
  COMMAND "${PYTHON}" -m pytest -q -p no:cacheprovider --gpu=emulated
    tests/high_order/test_multiply_high_order.py tests/high_order/test_sin_cos_tanh_high_order.py
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
math(EXPR timeout "300 * ${SLOWDOWN}")
set_tests_properties(cuda/high_order PROPERTIES LABELS cuda TIMEOUT ${timeout} ENVIRONMENT "${environment}")
