# `find_package(taglane)` gives these targets. Every path is found from this file's own, so an
# install can be moved.
#
#   taglane::taglane   the shared C library
#   taglane::static    the static one
#   taglane::fortran   the Fortran module, in a project that has enabled Fortran (component `fortran`)
#   taglane::command   the `taglane` command, for add_test and add_custom_command

cmake_policy(PUSH)
cmake_policy(VERSION 3.16...3.25)

get_filename_component(taglane_PREFIX "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(taglane_PREFIX "${taglane_PREFIX}/../../.." ABSOLUTE)

if(NOT TARGET taglane::taglane)
  add_library(taglane::taglane SHARED IMPORTED)
  set_target_properties(taglane::taglane PROPERTIES
    IMPORTED_LOCATION "${taglane_PREFIX}/lib/libtaglane.so.0"
    IMPORTED_SONAME libtaglane.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${taglane_PREFIX}/include")

  add_library(taglane::static STATIC IMPORTED)
  set_target_properties(taglane::static PROPERTIES
    IMPORTED_LOCATION "${taglane_PREFIX}/lib/libtaglane.a"
    INTERFACE_INCLUDE_DIRECTORIES "${taglane_PREFIX}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;rt;m")

  add_executable(taglane::command IMPORTED)
  set_target_properties(taglane::command PROPERTIES IMPORTED_LOCATION "${taglane_PREFIX}/bin/taglane")
endif()

include("${CMAKE_CURRENT_LIST_DIR}/taglaneFortran.cmake")

foreach(_taglane_component IN LISTS taglane_FIND_COMPONENTS)
  string(TOLOWER "${_taglane_component}" _taglane_name)
  if(_taglane_name STREQUAL "c" OR TARGET "taglane::${_taglane_name}")
    set(taglane_${_taglane_component}_FOUND TRUE)
  elseif(taglane_FIND_REQUIRED_${_taglane_component})
    set(taglane_FOUND FALSE)
    if(_taglane_name STREQUAL "fortran")
      set(taglane_NOT_FOUND_MESSAGE "There is no taglane::fortran: ${_taglane_no_fortran}.")
    else()
      set(taglane_NOT_FOUND_MESSAGE "taglane has no component `${_taglane_component}`, only `c` and `fortran`.")
    endif()
  endif()
endforeach()

cmake_policy(POP)
