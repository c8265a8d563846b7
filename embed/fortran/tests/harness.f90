! What the cases share. They work on any number of ranks.
module harness
  use, intrinsic :: iso_fortran_env, only: error_unit
  use taglane
  implicit none (type, external)
  private
  public :: worker, world, rank, ranks, left, right, join, check, refused

  type(taglane_worker) :: worker
  type(taglane_comm), protected :: world
  integer, protected :: rank, ranks, left, right

contains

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
