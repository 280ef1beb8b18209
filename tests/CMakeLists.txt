pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
add_compile_options(-Wno-unused-parameter) # cmocka passes every test a state

# `kvferry` with faults that a test can switch on: see support/faults.h.
add_executable(faulty_kvferry support/faults.c support/sanitizers.c)
target_link_libraries(faulty_kvferry PRIVATE kvferry_tools)
target_link_options(faulty_kvferry PRIVATE LINKER:--wrap=pread,--wrap=pwrite,--wrap=fdatasync
                    LINKER:--wrap=transport_read,--wrap=transport_drop,--wrap=transport_next_event)

add_library(test_support STATIC support/drive_fixture.c support/handoffs.c support/harness.c
                                support/codec_reference.c support/nodes.c support/oracle.c
                                support/raw_client.c support/toy_engine.c
                                ${PROJECT_SOURCE_DIR}/tools/commands/remote.c)
file(GLOB model_support CONFIGURE_DEPENDS support/model_*.c)
target_sources(test_support PRIVATE ${model_support})
target_link_libraries(test_support PUBLIC kvferry_engine PkgConfig::CMOCKA)

file(GLOB sources CONFIGURE_DEPENDS unit/*.c system/*.c)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(test_${name} ${source})
  target_link_libraries(test_${name} PRIVATE test_support)
  add_dependencies(test_${name} faulty_kvferry)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
  if(source MATCHES /system/)
    set_tests_properties(${name} PROPERTIES LABELS threaded)
  endif()
endforeach()

# These run a second time with their pages on a GPU, or report a skip.
set(gpu_tests by_layer compression handoff_layouts kernels layouts pinning transfers)
list(APPEND gpu_tests model_kernels model_kernels_attention model_kernels_sampling model_kernels_steps
     model_kernels_caches model_kernels_experts model_kernels_latent model_kernels_turns)
foreach(name ${gpu_tests})
  add_test(NAME ${name}_on_gpu COMMAND $<TARGET_FILE:test_${name}> gpu)
  set_tests_properties(${name}_on_gpu PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77 LABELS gpu)
endforeach()

# Programs that show a part of the engine to the Python tests, which hold it against transformers.
file(GLOB sources CONFIGURE_DEPENDS probes/*.c)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(probe_${name} ${source})
  target_link_libraries(probe_${name} PRIVATE kvferry_engine)
endforeach()

target_sources(test_etcd PRIVATE support/etcd_server.c)
add_dependencies(test_etcd kvferry_etcd)
# The slowest begin first, or one would be left to end alone.
set_tests_properties(transport handoff_layouts handoffs lifecycle peer_faults PROPERTIES COST 100)
set_tests_properties(api_failure model_kernels_steps thread_pool PROPERTIES LABELS threaded)
target_link_options(test_pinning PRIVATE LINKER:--wrap=populate_memory)
target_link_options(test_in_flight PRIVATE LINKER:--wrap=kv_cpu_kernel)
target_sources(test_route_choice PRIVATE ${PROJECT_SOURCE_DIR}/tools/route/chooser.c
                                         ${PROJECT_SOURCE_DIR}/tools/route/prefixes.c)
target_sources(test_transport PRIVATE support/transport_rig.c support/sanitizers.c)
target_sources(test_transport_handshake PRIVATE support/transport_rig.c support/sanitizers.c)

# So that a build for TSan can leave the others out.
add_custom_target(threaded_tests)
add_dependencies(threaded_tests ${modules})
get_directory_property(all_tests TESTS)
foreach(name ${all_tests})
  get_test_property(${name} LABELS labels)
  if(threaded IN_LIST labels)
    add_dependencies(threaded_tests test_${name})
  endif()
endforeach()

# Never linked: this gives the linter its flags. tests/python/test_install.py builds and runs it.
add_library(example OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/roundtrip.c)

add_subdirectory(fuzz)
add_subdirectory(simulation)
