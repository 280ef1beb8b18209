# The store, its clients and its peers in a world that a seed decides: see main.c.

# The linker can replace the calls of LMDB and libevent only if it has their objects.
foreach(name event_extra event_core lmdb)
  find_library(ARCHIVE_${name} lib${name}.a HINTS ${LIBRARIES_LIBRARY_DIRS})
  if(NOT ARCHIVE_${name})
    add_test(NAME simulation COMMAND sh -c "echo 'There is no lib${name}.a'; exit 77")
    set_tests_properties(simulation PROPERTIES SKIP_RETURN_CODE 77)
    return()
  endif()
  list(APPEND archives ${ARCHIVE_${name}})
endforeach()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(simulate ${sources})
target_link_libraries(simulate PRIVATE kvferry_insides ${archives})

file(GLOB replacing CONFIGURE_DEPENDS os/*.c)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${replacing})
foreach(source ${replacing})
  file(STRINGS ${source} lines REGEX "^REPLACE\\(")
  list(TRANSFORM lines REPLACE "^REPLACE\\([^,]+, ([a-z0-9_]+),.*" "LINKER:--wrap=\\1")
  target_link_options(simulate PRIVATE ${lines})
endforeach()

# A sanitizer makes a run several times slower.
if(KVFERRY_SANITIZE)
  add_test(NAME simulation COMMAND simulate --seeds 1-30)
else()
  add_test(NAME simulation COMMAND simulate --seeds 1-100)
  add_test(NAME simulation_replay COMMAND simulate --seeds 101-115 --twice)
  # These reach what few do: flushes that overlap a failed write, and a drive that falls silent.
  add_test(NAME simulation_two_flushes COMMAND simulate --seeds 2403)
  add_test(NAME simulation_silent_drive COMMAND simulate --seeds 2000)
  # A world of one engine and one drive, with a flush and a restart.
  add_test(NAME simulation_each_call COMMAND simulate --seeds 17 --requests 5 --fail-each-call)
endif()
