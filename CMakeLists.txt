cmake_minimum_required(VERSION 3.22)
project(kvferry VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Keeps the KV cache that a language model has computed, and brings it back")

set(KVFERRY_CUDA AUTO CACHE STRING "Build the CUDA modules: AUTO, ON or OFF")
set(KVFERRY_SANITIZE "" CACHE STRING "What to pass to -fsanitize=, such as address,undefined")
option(KVFERRY_WERROR "Treat warnings as errors" OFF)
option(KVFERRY_TESTS "Build the tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Modules are found beside the library and the command.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include_directories(. include)
add_compile_definitions(KVF_VERSION="${PROJECT_VERSION}" OPENSSL_SUPPRESS_DEPRECATED
                        $<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)
set(c_flags -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion -Wstrict-prototypes
            -Wmissing-prototypes -Wvla -Wformat=2 -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(KVFERRY_WERROR)
  list(APPEND c_flags -Werror)
endif()
if(KVFERRY_SANITIZE)
  list(APPEND c_flags -fsanitize=${KVFERRY_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1)
  if(KVFERRY_SANITIZE MATCHES address)
    list(APPEND c_flags -O1) # which compiles much faster
  endif()
  add_link_options(-fsanitize=${KVFERRY_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES IMPORTED_TARGET liburing lmdb libevent_core libevent_extra jansson
                  libcrypto libxxhash>=0.8)
if(NOT LIBRARIES_FOUND)
  message(FATAL_ERROR "A library is missing. On Debian or Ubuntu `./run build` installs them: "
          "liburing-dev liblmdb-dev libevent-dev libjansson-dev libssl-dev libxxhash-dev")
endif()

# Everything in libkvferry, as objects, so that the command and the tests can reach its insides.
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS base/*.c kernels/kv/*.c kvstore/*.c
     connectors/*.c)
file(GLOB transport_sources CONFIGURE_DEPENDS transport/*.c)
list(APPEND library_sources ${transport_sources})
list(FILTER library_sources EXCLUDE REGEX "/kv/cpu_[a-z]+\\.c$")
list(FILTER library_sources EXCLUDE REGEX "/kvstore/peers/etcd/[^/]*$")
add_library(kvferry_objects OBJECT ${library_sources})
target_link_libraries(kvferry_objects PUBLIC PkgConfig::LIBRARIES Threads::Threads ${CMAKE_DL_LIBS})
set(library_objects $<TARGET_OBJECTS:kvferry_objects>)

function(add_cpu_kernel name)
  add_library(kv_cpu_${name} OBJECT kernels/kv/cpu_kernel.c kernels/kv/cpu_codec.c)
  target_compile_definitions(kv_cpu_${name} PRIVATE KV_CPU_SET=${name})
  target_compile_options(kv_cpu_${name} PRIVATE -O3 ${ARGN})
  target_link_libraries(kv_cpu_${name} PRIVATE PkgConfig::LIBRARIES)
  set(library_objects ${library_objects} $<TARGET_OBJECTS:kv_cpu_${name}> PARENT_SCOPE)
endfunction()
add_cpu_kernel(portable)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_cpu_kernel(avx2 -mavx2)
  add_cpu_kernel(avx512 -mavx512bw)
endif()

add_library(kvferry_insides STATIC ${library_objects})
target_link_libraries(kvferry_insides PUBLIC PkgConfig::LIBRARIES Threads::Threads ${CMAKE_DL_LIBS})

add_library(kvferry SHARED ${library_objects})
target_link_libraries(kvferry PRIVATE PkgConfig::LIBRARIES Threads::Threads ${CMAKE_DL_LIBS})
set(symbols ${PROJECT_SOURCE_DIR}/connectors/symbols.map)
target_link_options(kvferry PRIVATE LINKER:-z,nodelete LINKER:--version-script,${symbols})
set_target_properties(kvferry PROPERTIES LINK_DEPENDS ${symbols})

include(cmake/engine.cmake)

file(GLOB_RECURSE tool_sources CONFIGURE_DEPENDS tools/*.c)
add_library(kvferry_tools OBJECT ${tool_sources})
target_link_libraries(kvferry_tools PUBLIC kvferry_engine)
add_executable(kvferry_command)
set_target_properties(kvferry_command PROPERTIES OUTPUT_NAME kvferry)
# Whole, so that two functions of one name are an error, and neither silently takes the other's place.
target_link_libraries(kvferry_command PRIVATE -Wl,--whole-archive kvferry_engine kvferry_insides
                                              -Wl,--no-whole-archive kvferry_tools)

include(cmake/etcd.cmake)
include(cmake/cuda.cmake)
include(cmake/transport.cmake)
include(cmake/install.cmake)

if(KVFERRY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
