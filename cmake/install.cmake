# `cmake --install`, the wheel's contents, and the Debian packages.
#
# The command, the library and the modules find each other by lying side by side, so all go to one
# folder, and the usual places get links.
if(SKBUILD)
  install(TARGETS kvferry kvferry_command ${modules} ${cuda_modules}
          LIBRARY DESTINATION kvferry/lib RUNTIME DESTINATION kvferry/lib)
  return()
endif()

# The same for every prefix, which `cmake --install` and cpack may choose later.
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Where libraries go, under the prefix")
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)
set(home ${CMAKE_INSTALL_LIBDIR}/kvferry)
set(made ${PROJECT_BINARY_DIR}/packaging)
file(MAKE_DIRECTORY ${made})

set_target_properties(kvferry PROPERTIES SOVERSION 0) # a wheel cannot hold the link that it needs
target_include_directories(kvferry INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
install(TARGETS kvferry EXPORT kvferry LIBRARY DESTINATION ${home})
install(TARGETS kvferry_command ${modules} LIBRARY DESTINATION ${home} RUNTIME DESTINATION ${home})
set(CPACK_COMPONENTS_ALL main) # or cpack would pass over the settings of a lone component
if(cuda_modules)
  list(APPEND CPACK_COMPONENTS_ALL cuda)
  install(TARGETS ${cuda_modules} LIBRARY DESTINATION ${home} COMPONENT cuda)
endif()

function(install_link name folder)
  file(RELATIVE_PATH target /${folder} /${home}/${name})
  file(CREATE_LINK ${target} ${made}/${name} SYMBOLIC)
  install(FILES ${made}/${name} DESTINATION ${folder})
endfunction()
install_link(kvferry ${CMAKE_INSTALL_BINDIR})
install_link(libkvferry.so ${CMAKE_INSTALL_LIBDIR})
install_link(libkvferry.so.0 ${CMAKE_INSTALL_LIBDIR})

install(FILES include/kvferry.h TYPE INCLUDE)
install(FILES deploy/systemd/kvferry.service DESTINATION lib/systemd/system)
install(FILES deploy/systemd/kvferry.conf DESTINATION lib/sysusers.d)
install(FILES README.md TYPE DOC)
install(FILES LICENSE TYPE DOC RENAME copyright)
install(DIRECTORY docs examples TYPE DOC)

file(RELATIVE_PATH up_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(packaging/kvferry.pc.in ${made}/kvferry.pc @ONLY)
install(FILES ${made}/kvferry.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

write_basic_package_version_file(${made}/kvferryConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${made}/kvferryConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/kvferry)
install(EXPORT kvferry NAMESPACE kvferry:: FILE kvferryConfig.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/kvferry)

# The CUDA modules are a package apart, which names no dependency on CUDA: that is often installed
# without apt, and a module that cannot load says why.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The kvferry project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_ENABLE_COMPONENT_DEPENDS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_NAME kvferry)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The store, the engine, the router and the C library.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_MAIN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/packaging/postinst
                                            ${PROJECT_SOURCE_DIR}/packaging/triggers)
set(CPACK_DEBIAN_CUDA_DESCRIPTION "Its modules for NVIDIA GPUs, which need the driver, cuBLAS and NCCL.")
set(CPACK_COMPONENT_CUDA_DEPENDS main)
include(CPack)
