# The back ends of the transport, each a module if its library is there. Nothing else links them, so
# one build runs with or without them.
function(add_transport_module name requirement)
  pkg_check_modules(TRANSPORT_${name} QUIET IMPORTED_TARGET ${requirement})
  if(NOT TRANSPORT_${name}_FOUND)
    message(STATUS "${requirement} was not found: building without the ${name} transport")
    return()
  endif()
  add_library(kvferry_${name} MODULE transport/modules/${name}.c)
  target_link_libraries(kvferry_${name} PRIVATE PkgConfig::TRANSPORT_${name} Threads::Threads)
  add_dependencies(kvferry_tools kvferry_${name})
  set(modules ${modules} kvferry_${name} PARENT_SCOPE)
endfunction()

add_transport_module(ucx ucx>=1.13)
add_transport_module(libfabric libfabric>=1.17)
