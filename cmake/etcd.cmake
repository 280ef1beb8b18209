# Membership by etcd. It is a module so that libkvferry does not bring libcurl into an engine.
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl>=7.68)
file(GLOB etcd_sources CONFIGURE_DEPENDS kvstore/peers/etcd/*.c)
add_library(kvferry_etcd MODULE ${etcd_sources})
# It gets private copies of what it uses of base/.
target_link_libraries(kvferry_etcd PRIVATE kvferry_insides PkgConfig::CURL)
target_link_options(kvferry_etcd PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
list(APPEND modules kvferry_etcd)
