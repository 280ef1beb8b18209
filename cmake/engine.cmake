# The inference engine and its kernels. Only the command links them, so libkvferry stays small.
pkg_check_modules(ENGINE_LIBRARIES IMPORTED_TARGET libpcre2-8 libutf8proc libcurl)
if(NOT ENGINE_LIBRARIES_FOUND)
  message(FATAL_ERROR "A library is missing. On Debian or Ubuntu `./run build` installs them: "
          "libpcre2-dev libutf8proc-dev libcurl4-openssl-dev")
endif()

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS engine/*.c kernels/model/*.c
     transport/collectives/*.c)
list(FILTER engine_sources EXCLUDE REGEX "/kernels/model/cpu/loops\\.c$")
add_library(kvferry_engine STATIC ${engine_sources})
target_link_libraries(kvferry_engine PUBLIC kvferry_insides PkgConfig::ENGINE_LIBRARIES m)

# The compiler may not fuse multiplications with additions, so that equal sums give equal bits.
set(cpu_model_flags -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(KVFERRY_SANITIZE MATCHES address)
  list(APPEND cpu_model_flags -O1 -g1) # which compiles several times faster
endif()
file(GLOB cpu_model_sources kernels/model/cpu/*.c transport/collectives/*.c)
set_source_files_properties(${cpu_model_sources} PROPERTIES COMPILE_OPTIONS "${cpu_model_flags}")

function(add_cpu_loops name title)
  add_library(cpu_loops_${name} OBJECT kernels/model/cpu/loops.c)
  target_compile_definitions(cpu_loops_${name} PRIVATE CPU_LOOPS=cpu_loops_${name}
                                                       CPU_LOOPS_NAME="${title}")
  target_compile_options(cpu_loops_${name} PRIVATE ${ARGN})
  target_sources(kvferry_engine PRIVATE $<TARGET_OBJECTS:cpu_loops_${name}>)
endfunction()
add_cpu_loops(portable portable)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_cpu_loops(avx2 AVX2 -mavx2 -mfma -mf16c)
  add_cpu_loops(avx512 AVX-512 -mavx512f)
endif()
