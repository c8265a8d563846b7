# A user's project. test.sh copies it out of the checkout, together with the sources that it names.
cmake_minimum_required(VERSION 3.16)
project(user C CXX Fortran)

find_package(taglane 0.1 REQUIRED COMPONENTS fortran)
# As when two parts of a project each look for it.
find_package(taglane REQUIRED)

add_compile_options(-Wall -Wextra -Werror)

add_executable(ring ring.c)
target_link_libraries(ring PRIVATE taglane::taglane)

configure_file(ring.c ring.cpp COPYONLY)
add_executable(ring-c++ "${CMAKE_CURRENT_BINARY_DIR}/ring.cpp")
target_link_libraries(ring-c++ PRIVATE taglane::taglane)

add_executable(ring-static ring.c)
target_link_libraries(ring-static PRIVATE taglane::static)

add_executable(scale_rm scale_rm.f90)
target_link_libraries(scale_rm PRIVATE taglane::fortran)

enable_testing()
add_test(NAME ring COMMAND taglane::command run -n 2 -- $<TARGET_FILE:ring>)
