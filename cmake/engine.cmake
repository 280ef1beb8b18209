# The inference engine and its kernels. Only the command links them, so libkvferry stays small.
pkg_check_modules(ENGINE_LIBRARIES IMPORTED_TARGET libpcre2-8 libutf8proc libcurl)
if(NOT ENGINE_LIBRARIES_FOUND)
  message(FATAL_ERROR "A library is missing. On Debian or Ubuntu `./run build` installs them: "
          "libpcre2-dev libutf8proc-dev libcurl4-openssl-dev")
endif()

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS engine/*.c kernels/model/*.c)
add_library(kvferry_engine STATIC ${engine_sources})
target_link_libraries(kvferry_engine PUBLIC kvferry_insides PkgConfig::ENGINE_LIBRARIES m)
