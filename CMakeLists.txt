# Registers each test file with CTest. Nothing is compiled.
cmake_minimum_required(VERSION 3.20)
project(primgrad NONE)
enable_testing()

find_program(PYTHON NAMES python3 python REQUIRED DOC "The interpreter that has the dev extra installed")

# Each test is a process of its own. Without cached bytecode, each would spend seconds on its imports.
set(cached_bytecode "PYTHONDONTWRITEBYTECODE=" "PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/bytecode")

# A test is labelled with its suite and with its folder, so `ctest -L high_order` and `ctest -L optimizer` both work.
function(add_suite suite timeout)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/tests" "tests/${suite}/test_*.py")
  foreach(file IN LISTS files)
    string(REGEX REPLACE "\\.py$" "" name "${file}")
    cmake_path(GET file PARENT_PATH folder)
    string(REPLACE "/" ";" labels "${folder}")
    add_test(
      NAME "${name}"
      COMMAND "${PYTHON}" -m pytest -q -p no:cacheprovider "tests/${file}"
      WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
    set_tests_properties("${name}" PROPERTIES LABELS "${labels}" TIMEOUT ${timeout} ENVIRONMENT "${cached_bytecode}")
  endforeach()
endfunction()

add_suite(high_order 90)
add_suite(legacy 300)
