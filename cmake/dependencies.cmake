find_package(Threads REQUIRED)

# Nothing below is REQUIRED, so that one run names all that is missing.
set(missing "")
macro(require variable name)
  if(NOT ${variable})
    string(APPEND missing "\n  ${name}")
  endif()
endmacro()

find_package(nlohmann_json QUIET)
require(nlohmann_json_FOUND "nlohmann/json (nlohmann-json3-dev)")
find_package(CLI11 QUIET)
require(CLI11_FOUND "CLI11 (libcli11-dev)")
if(BUILD_TESTING)
  find_package(Catch2 3.3 QUIET)
  require(Catch2_FOUND "Catch2 3.3 or later (libcatch2-dev), unless BUILD_TESTING is OFF")
endif()

# The CMake targets of fmt and spdlog would link the shared fmt; see fmt.cpp.
find_path(KILN_FMT_INCLUDE fmt/format-inl.h)
require(KILN_FMT_INCLUDE "fmt (libfmt-dev)")
find_path(KILN_SPDLOG_INCLUDE spdlog/spdlog.h)
require(KILN_SPDLOG_INCLUDE "spdlog (libspdlog-dev)")
find_path(KILN_TOML_INCLUDE toml++/toml.h)
require(KILN_TOML_INCLUDE "toml++ (libtomlplusplus-dev)")
find_path(KILN_DLPACK_INCLUDE dlpack/dlpack.h)
require(KILN_DLPACK_INCLUDE "DLPack (libdlpack-dev)")
find_path(KILN_XXHASH_INCLUDE xxhash.h)
require(KILN_XXHASH_INCLUDE "xxHash (libxxhash-dev)")
find_path(KILN_CURL_INCLUDE curl/curl.h)
require(KILN_CURL_INCLUDE "libcurl's headers (libcurl4-openssl-dev)")
find_path(KILN_SQLITE_INCLUDE sqlite3.h)
find_library(KILN_SQLITE_LIBRARY sqlite3)
require(KILN_SQLITE_LIBRARY "SQLite (libsqlite3-dev)")
find_path(KILN_ZSTD_INCLUDE zstd.h)
find_library(KILN_ZSTD_LIBRARY zstd)
require(KILN_ZSTD_LIBRARY "zstd (libzstd-dev)")

include(${CMAKE_CURRENT_LIST_DIR}/mlir.cmake)

# FindCUDAToolkit wants nvcc, which Kiln does not. NVRTC is found only to learn its folder.
set(cuda_search
    PATHS ENV CUDA_HOME /usr/local/cuda
    PATH_SUFFIXES targets/x86_64-linux/include targets/x86_64-linux/lib include lib64 lib)
find_path(KILN_CUDA_INCLUDE nvrtc.h ${cuda_search})
require(KILN_CUDA_INCLUDE "the CUDA 12 or 13 headers (set CUDA_HOME)")
find_library(KILN_NVRTC_LIBRARY nvrtc ${cuda_search})
require(KILN_NVRTC_LIBRARY "libnvrtc.so (set CUDA_HOME)")
find_library(KILN_CUDART_LIBRARY cudart_static ${cuda_search})
require(KILN_CUDART_LIBRARY "libcudart_static.a, for the examples (set CUDA_HOME)")

if(missing)
  message(FATAL_ERROR "Missing, with Debian's package names:${missing}\n"
          "Install them, or install micromamba, mamba or conda, delete ${PROJECT_BINARY_DIR} and "
          "run tools/dev again.")
endif()
cmake_path(GET KILN_NVRTC_LIBRARY PARENT_PATH KILN_NVRTC_DIR)
