# The Python package: its extension module, beside a whole install of the C library.
cmake_minimum_required(VERSION 3.25)
project(kiln_python LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_subdirectory(.. kiln)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_program(PATCHELF patchelf REQUIRED HINTS ${Python_EXECUTABLE}/..)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/arguments.cpp native/errors.cpp native/families.cpp native/module.cpp native/runtime.cpp
  native/tensors.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE kiln::kiln)
# The host's C++ library may be older than the compiler.
target_link_options(_native PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
install(TARGETS _native DESTINATION kiln)

install(CODE "
  set(prefix \"${KILN_PREFIX}\")
  set(patchelf \"${PATCHELF}\")
  set(module \"$<TARGET_FILE_NAME:_native>\")
  include(\"${CMAKE_CURRENT_LIST_DIR}/install_library.cmake\")")
