# Defines taglane::fortran, or leaves the reason why not in `_taglane_no_fortran`.
#
# A module file and the layout of an array's descriptor belong to one compiler. So the installed
# module is used only by the compiler that made it, and any other builds the installed source.

if(TARGET taglane::fortran)
  return()
endif()

set(_taglane_source "${taglane_PREFIX}/share/taglane/fortran")
get_property(_taglane_languages GLOBAL PROPERTY ENABLED_LANGUAGES)
if(NOT "Fortran" IN_LIST _taglane_languages)
  set(_taglane_no_fortran "enable Fortran before find_package(taglane)")
  return()
elseif(NOT EXISTS "${_taglane_source}/taglane.f90")
  set(_taglane_no_fortran "`make install` left the module's source out, and said why")
  return()
endif()

set(_taglane_installed_by "")
if(EXISTS "${taglane_PREFIX}/include/taglane/compiler.txt")
  file(STRINGS "${taglane_PREFIX}/include/taglane/compiler.txt" _taglane_installed_by LIMIT_COUNT 1)
endif()
execute_process(COMMAND "${CMAKE_Fortran_COMPILER}" --version OUTPUT_VARIABLE _taglane_compiler ERROR_QUIET)
string(REGEX MATCH "[^\n]+" _taglane_compiler "${_taglane_compiler}\n")

if(_taglane_installed_by AND _taglane_compiler STREQUAL _taglane_installed_by)
  add_library(taglane::fortran STATIC IMPORTED)
  set_target_properties(taglane::fortran PROPERTIES
    IMPORTED_LOCATION "${taglane_PREFIX}/lib/libtaglane_fortran.a"
    IMPORTED_LINK_INTERFACE_LANGUAGES Fortran
    INTERFACE_INCLUDE_DIRECTORIES "${taglane_PREFIX}/include/taglane"
    INTERFACE_LINK_LIBRARIES taglane::taglane)
  return()
endif()

execute_process(COMMAND sh "${_taglane_source}/find-binding.sh" "${CMAKE_Fortran_COMPILER}"
  OUTPUT_VARIABLE _taglane_binding OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
set(TAGLANE_FORTRAN_BINDING "" CACHE FILEPATH "The Fortran compiler's ISO_Fortran_binding.h, if it is not found")
if(TAGLANE_FORTRAN_BINDING)
  set(_taglane_binding "${TAGLANE_FORTRAN_BINDING}")
elseif(NOT _taglane_binding)
  set(_taglane_no_fortran
    "the ISO_Fortran_binding.h of ${CMAKE_Fortran_COMPILER} was not found; name it in TAGLANE_FORTRAN_BINDING")
  message(STATUS "There is no taglane::fortran: ${_taglane_no_fortran}")
  return()
endif()

if(NOT taglane_FIND_QUIETLY)
  message(STATUS "taglane::fortran will be built from source for ${CMAKE_Fortran_COMPILER}")
endif()
enable_language(C)
set(_taglane_modules "${CMAKE_CURRENT_BINARY_DIR}/taglane_fortran")
file(MAKE_DIRECTORY "${_taglane_modules}")
add_library(taglane_fortran STATIC EXCLUDE_FROM_ALL
  "${_taglane_source}/taglane.f90" "${_taglane_source}/taglane_glue.c")
set_target_properties(taglane_fortran PROPERTIES
  C_STANDARD 11 POSITION_INDEPENDENT_CODE ON Fortran_MODULE_DIRECTORY "${_taglane_modules}")
target_compile_definitions(taglane_fortran PRIVATE
  "$<$<COMPILE_LANGUAGE:C>:TAGLANE_FORTRAN_BINDING=\"${_taglane_binding}\">")
target_include_directories(taglane_fortran INTERFACE "${_taglane_modules}")
target_link_libraries(taglane_fortran PUBLIC taglane::taglane)
add_library(taglane::fortran ALIAS taglane_fortran)
