# A target for each parser, one to a file of targets/. `run` builds them with libFuzzer; every
# other build replays their seeds and findings.
file(GLOB target_sources CONFIGURE_DEPENDS targets/*.c)
set(FUZZ_TARGETS "")
foreach(source ${target_sources})
  cmake_path(GET source STEM name)
  string(APPEND FUZZ_TARGETS " TARGET(${name})")
  add_test(NAME fuzz_${name} COMMAND fuzz_replay ${name})
  set_tests_properties(fuzz_${name} PROPERTIES TIMEOUT 300)
endforeach()
set_source_files_properties(list.c PROPERTIES COMPILE_DEFINITIONS "FUZZ_TARGETS=${FUZZ_TARGETS}")

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(fuzz_targets OBJECT fuzz.c list.c ${support_sources} ${target_sources})
target_link_libraries(fuzz_targets PUBLIC kvferry_engine)
# See support/network.h.
foreach(name open close node_id address connect send read drop next_event)
  target_link_options(fuzz_targets INTERFACE LINKER:--wrap=transport_${name})
endforeach()
target_link_options(fuzz_targets INTERFACE LINKER:--wrap=clock_now_ns)

# As an archive, so that the command's own main stays out.
add_library(fuzz_tools STATIC $<TARGET_OBJECTS:kvferry_tools>)
add_executable(fuzz_replay replay.c)
target_link_libraries(fuzz_replay PRIVATE fuzz_targets fuzz_tools kvferry_engine)

add_library(fuzz_entry OBJECT json_mutator.c libfuzzer.c)
if(KVFERRY_SANITIZE MATCHES fuzzer)
  # Every store works this out as it opens. It reads no input, and would take most of the time.
  set_source_files_properties(${PROJECT_SOURCE_DIR}/kvstore/eviction/forecast.c DIRECTORY
                              ${PROJECT_SOURCE_DIR} PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_entry fuzz_targets fuzz_tools kvferry_engine)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
