! What the cases share. They work on any number of ranks.
module harness
  use, intrinsic :: iso_c_binding, only: c_null_ptr, c_ptr, c_size_t
  use, intrinsic :: iso_fortran_env, only: error_unit
  use taglane
  implicit none (type, external)
  private
  public :: worker, world, rank, ranks, left, right, join, check, refused, unavailable, wrapped_malloc

  type(taglane_worker) :: worker
  type(taglane_comm), protected :: world
  integer, protected :: rank, ranks, left, right
  ! No `allocate` of this many bytes succeeds.
  integer(c_size_t) :: unavailable = -1

  interface
    function real_malloc(bytes) bind(c, name="__real_malloc") result(memory)
      import
      implicit none (type, external)
      integer(c_size_t), value, intent(in) :: bytes
      type(c_ptr) :: memory
    end function real_malloc
  end interface

contains

  ! With `--wrap=malloc` the linker gives this to the cases and the module, but not to the C library.
  function wrapped_malloc(bytes) bind(c, name="__wrap_malloc") result(memory)
    integer(c_size_t), value, intent(in) :: bytes
    type(c_ptr) :: memory

    memory = c_null_ptr
    if (bytes /= unavailable) memory = real_malloc(bytes)
  end function wrapped_malloc

  subroutine join()
    call taglane_worker_open(worker, settings=[" TAGLANE_STALL_REPORT=30s  "])
    call taglane_worker_world(worker, world)
    call taglane_comm_rank(world, rank)
    call taglane_comm_size(world, ranks)
    left = modulo(rank - 1, ranks)
    right = modulo(rank + 1, ranks)
  end subroutine join

  subroutine check(condition, what)
    logical, intent(in) :: condition
    character(len=*), intent(in) :: what

    if (condition) return
    write (error_unit, "('rank ', i0, ': failed: ', a, /, '  last error: ', a)") &
        rank, what, taglane_error_message()
    error stop 3
  end subroutine check

  ! The last call was invalid, and its message has these words.
  subroutine refused(ierror, words)
    integer, intent(in) :: ierror
    character(len=*), intent(in) :: words

    call check(ierror == TAGLANE_ERROR_INVALID, "an error about " // words)
    call check(index(taglane_error_message(), words) > 0, "a message with " // words)
  end subroutine refused
end module harness
