# Builds against an installed kvferry.
cmake_minimum_required(VERSION 3.22)
project(roundtrip C)
find_package(kvferry 0.1 REQUIRED)
add_executable(roundtrip roundtrip.c)
target_link_libraries(roundtrip PRIVATE kvferry::kvferry)
