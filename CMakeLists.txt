cmake_minimum_required(VERSION 3.25)
project(kiln VERSION 0.1.0 LANGUAGES C)

if(NOT PROJECT_IS_TOP_LEVEL)
  include(cmake/subproject.cmake)
  return()
endif()
enable_language(CXX)

option(BUILD_TESTING "Build the tests" ON)
option(KILN_SANITIZE "Build with ASan and UBSan" OFF)
option(KILN_FUZZ "Build the readers' harnesses for libFuzzer; needs Clang" OFF)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})
# NVRTC is opened by soname, so the run path decides which one is used. A separate run path for the
# build tree would be padded with empty entries, which search the current folder.
set(private_libdir ${CMAKE_INSTALL_LIBDIR}/kiln)
set(CMAKE_INSTALL_RPATH
  $ORIGIN/kiln $ORIGIN/../${private_libdir} $ORIGIN/../${CMAKE_INSTALL_LIBDIR} ${KILN_NVRTC_DIR})
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)

add_compile_options(-fPIC -Wall -Wextra -Wno-missing-field-initializers -ffunction-sections)
add_link_options(LINKER:--gc-sections,--as-needed)
if(KILN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()
if(KILN_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# Paths and the C++ libraries that every source may use. fmt, spdlog and xxHash are compiled in, so
# that they cannot clash with a host's own.
add_library(kiln_headers INTERFACE)
target_include_directories(kiln_headers INTERFACE . include src templates)
target_include_directories(kiln_headers SYSTEM INTERFACE
  ${KILN_CUDA_INCLUDE} ${KILN_DLPACK_INCLUDE} ${KILN_FMT_INCLUDE} ${KILN_SPDLOG_INCLUDE}
  ${KILN_SQLITE_INCLUDE} ${KILN_TOML_INCLUDE} ${KILN_XXHASH_INCLUDE} ${KILN_ZSTD_INCLUDE})
target_compile_definitions(kiln_headers INTERFACE
  KILN_VERSION="${PROJECT_VERSION}" SPDLOG_FMT_EXTERNAL XXH_INLINE_ALL)
target_link_libraries(kiln_headers INTERFACE nlohmann_json::nlohmann_json)

file(GLOB_RECURSE template_files CONFIGURE_DEPENDS templates/*)
set(embedded_source ${PROJECT_BINARY_DIR}/embedded_templates.cpp)
add_custom_command(
  OUTPUT ${embedded_source}
  COMMAND ${CMAKE_COMMAND} -DTEMPLATE_DIR=${PROJECT_SOURCE_DIR}/templates
          -DOUTPUT=${embedded_source} -P ${PROJECT_SOURCE_DIR}/cmake/embed_templates.cmake
  # The list is a dependency too, so that removing a template counts as a change.
  DEPENDS ${template_files} cmake/embed_templates.cmake ${PROJECT_BINARY_DIR}/template_list.txt
  COMMENT "Embedding templates"
  VERBATIM)
file(CONFIGURE OUTPUT template_list.txt CONTENT "${template_files}")

set(shipped_records ${PROJECT_SOURCE_DIR}/cache/shipped/h100.json)
set(shipped_source ${PROJECT_BINARY_DIR}/embedded_records.cpp)
add_custom_command(
  OUTPUT ${shipped_source}
  COMMAND ${CMAKE_COMMAND} -DINPUT=${shipped_records} -DOUTPUT=${shipped_source}
          -P ${PROJECT_SOURCE_DIR}/cmake/embed_records.cmake
  DEPENDS ${shipped_records} cmake/embed_records.cmake
  COMMENT "Embedding the shipped tuning records"
  VERBATIM)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp cache/*.cpp)
add_library(kiln_core STATIC ${core_sources} ${embedded_source} ${shipped_source} cmake/fmt.cpp)
target_link_libraries(kiln_core PUBLIC
  kiln_headers ${KILN_SQLITE_LIBRARY} ${KILN_ZSTD_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(kiln_core SYSTEM PRIVATE ${KILN_MLIR_INCLUDE})
target_link_libraries(kiln_core PRIVATE ${KILN_MLIR_LIBRARIES})
# MLIR's inline functions must be built as its archives were: their assertions abort, and under ASan
# they poison memory that the archives then use.
set_source_files_properties(src/variants/emit.cpp src/variants/module.cpp PROPERTIES
  COMPILE_DEFINITIONS NDEBUG COMPILE_OPTIONS -fno-sanitize=all)

# The linker drops all that the exported functions do not reach.
add_library(kiln SHARED $<TARGET_OBJECTS:kiln_core>)
target_include_directories(kiln INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(kiln SYSTEM INTERFACE $<BUILD_INTERFACE:${KILN_DLPACK_INCLUDE}>)
target_link_libraries(kiln PRIVATE kiln_core)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(kiln PRIVATE
  -static-libstdc++ -static-libgcc LINKER:--no-undefined LINKER:--version-script=${exports})
# conda's linker does not follow a library's run path to its dependencies.
cmake_path(GET KILN_SQLITE_LIBRARY PARENT_PATH dependency_dir)
target_link_options(kiln INTERFACE
  $<BUILD_INTERFACE:LINKER:-rpath-link,${dependency_dir}>
  $<INSTALL_INTERFACE:LINKER:-rpath-link,$<INSTALL_PREFIX>/${private_libdir}>)
set_target_properties(kiln PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports}
  LINKER_LANGUAGE CXX)

file(GLOB cli_sources CONFIGURE_DEPENDS tools/cli/*.cpp)
add_executable(kiln_cli ${cli_sources})
target_include_directories(kiln_cli SYSTEM PRIVATE ${KILN_CURL_INCLUDE})
target_link_libraries(kiln_cli PRIVATE kiln_core CLI11::CLI11)
target_link_options(kiln_cli PRIVATE -static-libstdc++ -static-libgcc)
set_target_properties(kiln_cli PROPERTIES OUTPUT_NAME kiln EXPORT_NAME cli)

include(cmake/install.cmake)

# What users run, without the tests.
add_custom_target(products DEPENDS kiln kiln_cli)

file(GLOB example_sources CONFIGURE_DEPENDS examples/*.c)
foreach(source IN LISTS example_sources)
  cmake_path(GET source STEM example)
  add_executable(${example} ${source})
  target_include_directories(${example} SYSTEM PRIVATE ${KILN_CUDA_INCLUDE})
  target_link_libraries(${example} PRIVATE
    kiln ${KILN_CUDART_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} rt m)
  add_dependencies(products ${example})
  list(APPEND bundled_programs ${example})
endforeach()

if(BUILD_TESTING)
  enable_testing()
  include(cmake/tests.cmake)
  include(cmake/fuzz.cmake)
  include(cmake/bundle.cmake)
endif()
