# Test script: LIBRARY must export all of the C API and no more, and load nothing that a host may
# bring itself.

execute_process(COMMAND ${NM} --dynamic --defined-only --format=posix ${LIBRARY}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" strays "${symbols}")
list(FILTER strays EXCLUDE REGEX "^kiln_")
if(strays)
  message(FATAL_ERROR "${LIBRARY} must export kiln_* and no more, but exports:\n${symbols}")
endif()

file(GLOB headers ${CMAKE_CURRENT_LIST_DIR}/../include/kiln/*.h)
execute_process(COMMAND ${CMAKE_COMMAND} -E cat ${headers}
                OUTPUT_VARIABLE declarations COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "\nKILN_API [^(]+" functions "${declarations}")
list(TRANSFORM functions REPLACE ".* " "")
foreach(function IN LISTS functions ITEMS kiln_version)
  if(NOT symbols MATCHES "(^|\n)${function} ")
    message(FATAL_ERROR "${LIBRARY} does not export ${function}, which kiln.h declares")
  endif()
endforeach()

execute_process(COMMAND ${OBJDUMP} --private-headers ${LIBRARY}
                OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
if(headers MATCHES "NEEDED +(lib(cuda|nvrtc|fmt|spdlog|stdc|LLVM|MLIR)[^\n]*)")
  message(FATAL_ERROR "${LIBRARY} must not link ${CMAKE_MATCH_1}")
endif()
