# Instruments everything that is built. Sets POOLSHIM_SANITIZER_RUNTIME to the library that must
# lead LD_PRELOAD, so that a program built without the sanitizer can load an instrumented shim.
set(POOLSHIM_SANITIZE "" CACHE STRING "Sanitizer: address (with undefined) or thread")
set_property(CACHE POOLSHIM_SANITIZE PROPERTY STRINGS "" address thread)

if(NOT POOLSHIM_SANITIZE)
  return()
elseif(POOLSHIM_SANITIZE STREQUAL "address")
  set(sanitizer_flags -fsanitize=address,undefined -fno-sanitize-recover=undefined)
  set(sanitizer_library libasan.so)
elseif(POOLSHIM_SANITIZE STREQUAL "thread")
  set(sanitizer_flags -fsanitize=thread)
  set(sanitizer_library libtsan.so)
else()
  message(FATAL_ERROR "POOLSHIM_SANITIZE=${POOLSHIM_SANITIZE} is unknown; use address or thread")
endif()

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  message(FATAL_ERROR "POOLSHIM_SANITIZE needs g++, whose sanitizer runtimes can be preloaded")
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitizer_flags};-fno-omit-frame-pointer>")
add_link_options(${sanitizer_flags})
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${sanitizer_library}
                OUTPUT_VARIABLE POOLSHIM_SANITIZER_RUNTIME OUTPUT_STRIP_TRAILING_WHITESPACE)
