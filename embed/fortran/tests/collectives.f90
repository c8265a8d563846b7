module collectives
  use, intrinsic :: iso_c_binding, only: c_associated, c_f_pointer, c_int, c_ptr, c_size_t
  use, intrinsic :: iso_fortran_env, only: int8, int16, int64, real32, real64
  use harness
  use taglane
  implicit none (type, external)
  private
  public :: test_collectives

contains

  subroutine test_collectives()
    call reductions()
    call blocks()
    call mistakes()
    call own_runtime()
  end subroutine test_collectives

  ! Writes the digits of one number after those of the other, which does not commute.
  subroutine concatenate(left, into, count, context) bind(c)
    type(c_ptr), value :: left, into, context
    integer(c_size_t), value :: count
    integer(int64), pointer :: before(:), after(:)

    call check(.not. c_associated(context), "no context")
    call c_f_pointer(left, before, [count])
    call c_f_pointer(into, after, [count])
    after = before * 10**(1 + int(log10(real(after)), int64)) + after
  end subroutine concatenate

  subroutine reductions()
    integer(int8) :: tiny
    integer(int16) :: small
    integer(int64) :: digits, expected
    real(real32) :: single
    real(real64), asynchronous :: own(2, 2), total(4)
    complex(real64) :: z
    type(taglane_request) :: request
    integer :: i, sum_below

    call taglane_allreduce(world, int(-rank, int8), tiny, TAGLANE_REDUCE_MIN)
    call taglane_allreduce(world, int(rank, int16), small, TAGLANE_REDUCE_MAX)
    call taglane_allreduce(world, 0.5, single, TAGLANE_REDUCE_SUM)
    call check(tiny == 1 - ranks .and. small == ranks - 1 .and. nint(2 * single) == ranks, "kinds")
    z = (1, 2)
    call taglane_allreduce(world, output=z, operation=TAGLANE_REDUCE_SUM)
    call check(nint(z%re) == ranks .and. nint(z%im) == 2 * ranks, "a complex sum in place")
    sum_below = 0
    call taglane_exclusive_scan(world, 2, sum_below, TAGLANE_REDUCE_SUM)
    call check(sum_below == 2 * rank, "a scan")

    call taglane_allreduce_init(world, own, total, TAGLANE_REDUCE_SUM, request)
    do i = 1, 2
      own = i
      call taglane_start(request)
      call taglane_wait(request)
      call check(all(nint(total) == i * ranks), "a persistent reduction")
    end do
    call taglane_request_free(request)

    expected = 0
    do i = 1, ranks
      expected = 10 * expected + i
    end do
    if (rank == 0) then
      call taglane_reduce(world, 1_int64, digits, TAGLANE_REDUCE_ORDERED, 0, callback=concatenate)
      call check(digits == expected, "a callback")
    else
      call taglane_reduce(world, rank + 1_int64, operation=TAGLANE_REDUCE_ORDERED, root=0, &
          callback=concatenate)
    end if
  end subroutine reductions

  subroutine blocks()
    integer, asynchronous :: own(2), table(2, 0:ranks - 1)
    integer :: counts(ranks), ragged(ranks * (ranks + 1) / 2), back(ranks), i, j
    type(taglane_request) :: request

    own = [rank, -rank]
    call taglane_iallgather(world, own, table, request)
    call taglane_wait(request)
    call check(all(table(2, :) == [(-i, i=0, ranks - 1)]), "a nonblocking allgather")
    call taglane_scatter(world, table + 1, own, 0)
    call check(all(own == [rank + 1, 1 - rank]), "a scatter")
    table = rank
    call taglane_alltoall(world, output=table)
    call check(all(table(1, :) == [(i, i=0, ranks - 1)]), "an alltoall in place")
    call taglane_broadcast(world, own, ranks - 1)
    call check(own(1) == ranks, "a broadcast")

    counts = [(i, i=1, ranks)]
    call taglane_allgatherv(world, [(rank, i=0, rank)], ragged, counts)
    call check(all(ragged == [((i, j=0, i), i=0, ranks - 1)]), "counts of elements")
    counts = 1
    if (rank == 0) then
      call taglane_gatherv(world, rank, back, counts, 0, displacements=[(ranks - i, i=1, ranks)])
      call check(all(back == [(ranks - i, i=1, ranks)]), "displacements")
    else
      call taglane_gatherv(world, rank, root=0)
    end if
    call taglane_alltoallv(world, [(10 * rank + i, i=0, ranks - 1)], counts, back, counts)
    call check(all(back == [(10 * i + rank, i=0, ranks - 1)]), "an alltoallv")
  end subroutine blocks

  ! Every rank makes each mistake, and so none waits for another.
  subroutine mistakes()
    integer, asynchronous :: values(2 * ranks)
    integer :: ierror, i
    real :: reals(2)
    logical :: flag
    type(taglane_request) :: request

    values = 0
    call taglane_ibroadcast(world, values(2 * ranks:1:-1), 0, request, ierror)
    call refused(ierror, "`data` is a section that is not contiguous")
    call taglane_allreduce(world, [1, 2], reals, TAGLANE_REDUCE_SUM, ierror)
    call refused(ierror, "differ in type")
    call taglane_allreduce(world, 1.0, reals, TAGLANE_REDUCE_SUM, ierror)
    call refused(ierror, "`input` has 4 bytes, but `output` has 8")
    call taglane_allreduce(world, .true., flag, TAGLANE_REDUCE_AND, ierror)
    call refused(ierror, "give a `callback`")
    call taglane_allgather(world, [1, 2, 3], values, ierror)
    call refused(ierror, "too few")
    call taglane_allgatherv(world, [1, 2, 3], values, [(3, i=1, ranks)], ierror)
    call refused(ierror, "is outside `output`")
    call taglane_gather(world, 1, root=rank, ierror=ierror)
    call refused(ierror, "`output` is missing")
  end subroutine mistakes

  function gather_over_world(context, mine, length, all) bind(c) result(code)
    type(c_ptr), value :: context, mine, all
    integer(c_size_t), value :: length
    integer(c_int) :: code
    integer(int8), pointer :: own(:), everybody(:)

    call check(.not. c_associated(context), "no context")
    call c_f_pointer(mine, own, [length])
    call c_f_pointer(all, everybody, [length * ranks])
    call taglane_allgather(world, own, everybody, code)
  end function gather_over_world

  subroutine own_runtime()
    type(taglane_worker) :: second
    type(taglane_comm) :: comm
    integer :: ierror, total

    call taglane_worker_open(second, ierror, settings=["TAGLANE_STATS=0  ", "TAGLANE_SPIN=soon"])
    call check(ierror == TAGLANE_ERROR_SETTINGS, "a wrong setting")
    call taglane_worker_open(second, all_gather=gather_over_world, rank=rank, size=ranks)
    call taglane_worker_world(second, comm)
    call taglane_allreduce(comm, 1, total, TAGLANE_REDUCE_SUM)
    call check(total == ranks, "a job that an all-gather formed")
    call taglane_worker_close(second)
  end subroutine own_runtime
end module collectives
