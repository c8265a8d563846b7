module memory
  use, intrinsic :: iso_c_binding, only: c_associated, c_f_pointer, c_funloc, c_funptr, c_int, c_loc, &
      c_null_ptr, c_ptr
  use, intrinsic :: iso_fortran_env, only: compiler_version, int64, real32, real64
  use harness
  use taglane
  implicit none (type, external)
  private
  public :: test_memory

contains

  subroutine test_memory()
    call lanes()
    call arrays_with_their_own_bounds()
    call meshes()
    call wrong_plans()
    call windows()
    call accesses()
    call nothing_is_cached()
    call allocations()
    call active_messages()
    call progress_thread()
  end subroutine test_memory

  subroutine lanes()
    type(taglane_lane) :: lane
    real(real64), pointer :: slot(:)
    integer :: step, ierror

    call taglane_lane_open(world, 80, right, left, 1, lane, options=taglane_lane_options(depth=3))
    call taglane_lane_receive(lane, slot, ierror, timeout_ns=TAGLANE_NOW)
    call check(ierror == TAGLANE_ERROR_TIMEOUT .and. .not. associated(slot), "an empty lane")
    call taglane_barrier(world)
    do step = 1, 10
      call taglane_lane_acquire(lane, slot)
      call check(size(slot) == 10, "a whole slot")
      slot = rank + step
      call taglane_lane_publish(lane, taglane_bytes(slot(:step)))
      call taglane_lane_receive(lane, slot)
      call check(size(slot) == step .and. all(nint(slot) == left + step), "a published slot")
      call taglane_lane_release(lane)
    end do
    call taglane_lane_acquire(lane, slot)
    call taglane_lane_publish(lane, 12)
    call taglane_lane_flush(lane)
    call taglane_lane_flush(lane, timeout_ns=TAGLANE_NOW)
    call taglane_lane_flush(lane, ierror, timeout_ns=-5_int64)
    call refused(ierror, "-5 ns")
    call taglane_lane_receive(lane, slot, ierror)
    call refused(ierror, "12 bytes is no whole number of 8-byte elements")
    call taglane_lane_release(lane)
    call taglane_lane_close(lane)
  end subroutine lanes

  ! The first dimension is split round the ring, with padding that differs between ranks. The second
  ! wraps onto this rank. One field has cells of three numbers, and one is the library's.
  subroutine arrays_with_their_own_bounds()
    integer, allocatable, target :: plain(:, :)
    real(real32), allocatable, target :: wind(:, :, :)
    integer(int64), pointer :: allocated(:, :)
    integer :: expected(-3 - rank:8, 9:13), lower(2), upper(2), i, j, method
    type(taglane_halo) :: plan
    type(c_ptr) :: cells

    lower = lbound(expected)
    upper = ubound(expected)
    allocate (plain(lower(1):8, 9:13), source=-1)
    allocate (wind(3, lower(1):8, 9:13), source=-1.0)
    call taglane_halo_open(world, lower, upper, &
        [taglane_split(2, 10, 12, 1, [rank, rank]), taglane_split(1, 0, 4, 2, [left, right])], &
        [taglane_field_of(plain), taglane_field_of(wind), taglane_field_like(0_int64)], 1, plan, reach=2)
    call taglane_halo_method(plan, [1, 0], method)
    call check(method == TAGLANE_HALO_DIRECT .or. method == TAGLANE_HALO_PACKED, "a face's method")
    call taglane_halo_method(plan, [0, 1], method)
    call check(method == TAGLANE_HALO_NO_FACE, "steps go by dimension")
    call taglane_halo_cells(plan, 3, cells)
    call taglane_associate(allocated, cells, lower, upper)
    call check(all(lbound(allocated) == lower) .and. all(ubound(allocated) == upper), "its bounds")

    expected = -1
    do concurrent (i=-2:6, j=9:13)
      expected(i, j) = 10 * modulo(5 * rank + i, 5 * ranks) + modulo(j - 10, 3)
    end do
    plain(0:4, 10:12) = expected(0:4, 10:12)
    wind(:, 0:4, 10:12) = spread(real(expected(0:4, 10:12)), 1, 3)
    allocated = plain
    call taglane_halo_ready(plan)
    call taglane_halo_start(plan, first=2)
    call taglane_halo_finish(plan)
    call check(all(allocated == expected), "the library's field")
    call check(all(nint(wind) == spread(expected, 1, 3)), "cells of three numbers")
    call check(count(plain /= -1) == 15, "a field that was left out")
    call taglane_halo_exchange(plan, first=1, count=1)
    call check(all(plain == expected), "halos, corners and padding")
    call taglane_halo_close(plan)
  end subroutine arrays_with_their_own_bounds

  subroutine meshes()
    real(real64), target :: force(2, 3)
    type(taglane_halo) :: plan

    force = rank
    call taglane_halo_open_mesh(world, [2 * rank, 2 * rank + 1], [2 * right], [taglane_field_of(force)], &
        2, plan)
    call taglane_halo_exchange(plan)
    call check(all(nint(force(:, 3)) == right), "a ghost")
    call taglane_halo_start_sum(plan, TAGLANE_NUMBER_DOUBLE)
    call taglane_halo_finish(plan)
    call check(all(nint(force(:, 1)) == 2 * rank) .and. all(nint(force(:, 2)) == rank), "a sum")
    call taglane_halo_close(plan)
  end subroutine meshes

  subroutine wrong_plans()
    real, target :: good(0:5, 4), wide(0:6, 4)
    real, allocatable, target :: gone(:, :)
    type(taglane_window) :: window
    type(taglane_split) :: split
    type(taglane_array) :: unset
    type(taglane_halo) :: plan
    type(taglane_cartesian) :: grid
    integer :: ierror, short(1), first, length

    split = taglane_split(1, 1, 4, 1, [rank, rank])
    call taglane_halo_open(world, [0, 1], [5, 4], [split], [taglane_field_of(wide)], 3, plan, ierror)
    call refused(ierror, "dimension 1 of field 1 has 7 cells, but the plan has 6")
    call taglane_halo_open(world, [0, 1], [5, 4], [split], [taglane_field_of(wide(0:5, :))], 3, plan, ierror)
    call refused(ierror, "field 1 is not a contiguous array")
    call taglane_halo_open(world, [0, 1], [5, 4], [split], [taglane_field_of(good), unset], 3, plan, ierror)
    call refused(ierror, "field 2 was not made")
    call taglane_halo_open(world, [1, 1], [6, 4], [split], [taglane_field_of(good)], 3, plan, ierror)
    call refused(ierror, "1:4 with a halo of 1 does not lie within the bounds 1:6")
    call taglane_halo_open(world, [0, 1], [5, 4], [split, split], [taglane_field_of(good)], 3, plan, ierror)
    call refused(ierror, "split twice")
    ! Under gfortran an array that was deallocated keeps its bounds. Other compilers make it empty.
    if (index(compiler_version(), "GCC") > 0) then
      allocate (gone(0:5, 4))
      deallocate (gone)
      call taglane_halo_open(world, [0, 1], [5, 4], [split], [taglane_field_of(gone)], 3, plan, ierror)
      call refused(ierror, "that is allocated")
      call taglane_window_open(world, gone, window, ierror)
      call refused(ierror, "`memory` is not allocated")
    end if
    split%dim = 3
    call taglane_halo_open(world, [0, 1], [5, 4], [split], [taglane_field_of(good)], 3, plan, ierror)
    call refused(ierror, "no dimension 3")

    call taglane_cartesian_create(6, [0, 0], [.true., .false.], grid)
    call taglane_cartesian_part(grid, 5, 1, 30, first, length)
    call check(all(grid%shape(:2) == [3, 2]) .and. first == 21 .and. length == 10, "a rank's part")
    call taglane_cartesian_part(grid, 5, 0, 30, first, length, ierror)
    call refused(ierror, "`axis` is 0")
    call taglane_cartesian_coordinates(grid, 5, short, ierror)
    call refused(ierror, "needs 2")
  end subroutine wrong_plans

  subroutine windows()
    integer(int64), target, asynchronous :: own(4), matrix(3, 3)
    integer(int64) :: old
    type(taglane_window) :: window
    type(taglane_request) :: arrival, local, remote
    integer :: ierror, bytes

    own = 0
    matrix = rank
    call taglane_window_open(world, own, window)
    call taglane_notification_init(window, left, 5, 1, arrival)
    call taglane_start(arrival)
    call taglane_iput_split(window, matrix(2, :), right, 8, local, remote, tag=5)
    call taglane_wait(local)
    call taglane_wait(remote)
    call taglane_wait(arrival)
    call check(all(own(2:) == left), "a notified put of a row")
    call taglane_request_free(arrival)
    call taglane_fetch_and_op(window, TAGLANE_ATOMIC_ADD, 1_int64, result=old, rank=0, offset=0)
    call taglane_window_fence(window)
    call taglane_get(window, old, 0, 0_int64)
    call check(old == ranks, "an atomic sum")
    call taglane_fetch_and_op(window, TAGLANE_ATOMIC_ADD, 1, result=old, rank=0, offset=0, ierror=ierror)
    call refused(ierror, "one type and kind")
    call taglane_put(window, old, 0, -8, ierror)
    call refused(ierror, "`offset` is -8")
    call taglane_window_close(window)

    call taglane_window_allocate(world, 16 + rank, window)
    call taglane_window_len(window, right, bytes)
    call check(bytes == 16 + right, "the library's window")
    call taglane_window_close(window)
  end subroutine windows

  subroutine accesses()
    real(real64), target :: sums(3), parts(3)
    integer, target :: flags(2), flag, nobody
    complex, target :: z
    type(taglane_window) :: window, second
    type(taglane_request) :: arrival, local
    integer :: ierror, offset

    sums = 1
    parts = [1, 2, 3] + 10 * rank
    call taglane_window_open(world, sums, window)
    call taglane_notification_init(window, left, 6, 1, arrival)
    call taglane_start(arrival)
    call taglane_window_access(window, local=local, accesses=[ &
        taglane_access_of(TAGLANE_ACCESS_ACCUMULATE, parts(1), right, 0, TAGLANE_ATOMIC_ADD), &
        taglane_access_of(TAGLANE_ACCESS_GET_ACCUMULATE, parts(2:), right, 8_int64, &
        TAGLANE_ATOMIC_ADD, tag=6)])
    call taglane_wait(local)
    call check(all(nint(parts) == [1 + 10 * rank, 1, 1]), "the values that were fetched")
    call taglane_wait(arrival)
    call taglane_notification_offset(arrival, offset)
    call taglane_request_free(arrival)
    call taglane_window_fence(window)
    call check(offset == 8 .and. all(nint(sums) == [2, 3, 4] + 10 * left), "accumulated slices")

    flags = [0, 7]
    flag = 5
    nobody = 0
    call taglane_window_open(world, flags, second)
    call taglane_window_access(second, [taglane_access_of(TAGLANE_ACCESS_ACCUMULATE, flag, right, 0, &
        TAGLANE_ATOMIC_COMPARE_SWAP, expected=nobody)])
    call taglane_window_close(second)
    call check(all(flags == [5, 7]), "a compare-and-swap")

    call taglane_window_access(window, [taglane_access_of(TAGLANE_ACCESS_GET, parts, 0, 0), &
        taglane_access_of(TAGLANE_ACCESS_GET, parts(::2), 0, 0)], ierror)
    call refused(ierror, "access 2 is not of a contiguous array")
    call taglane_window_access(window, [taglane_access_of(TAGLANE_ACCESS_PUT, flag, 0, -4)], ierror)
    call refused(ierror, "negative offset")
    call taglane_window_access(window, [taglane_access_of(TAGLANE_ACCESS_ACCUMULATE, z, 0, 0)], ierror)
    call refused(ierror, "takes integers or reals")
    call taglane_window_access(window, [taglane_access_of(TAGLANE_ACCESS_ACCUMULATE, parts, 0, 0, &
        TAGLANE_ATOMIC_COMPARE_SWAP, expected=nobody)], ierror)
    call refused(ierror, "`expected`")
    call taglane_window_close(window)
  end subroutine accesses

  ! These variables reach the library only as addresses inside a struct. An optimising compiler that
  ! took such a struct for read-only would go on using the values that were stored here.
  subroutine nothing_is_cached()
    integer, target :: exposed, fetched, slots(2)
    integer, pointer :: slot(:)
    type(taglane_window) :: window
    type(taglane_lane) :: lane

    exposed = 100 + rank
    fetched = -1
    call taglane_window_open(world, exposed, window)
    call taglane_window_access(window, [taglane_access(kind=TAGLANE_ACCESS_GET, rank=right, &
        data=c_loc(fetched), len=4)])
    call check(fetched == 100 + right, "what an access has fetched")
    call taglane_window_fence(window)
    exposed = -1
    call taglane_window_fence(window)
    call taglane_put(window, rank, right, 0)
    call taglane_window_close(window)
    call check(exposed == left, "what a peer has put")

    slots = -1
    call taglane_lane_open(world, 4, right, left, 4, lane, &
        options=taglane_lane_options(receive_memory=c_loc(slots)))
    call taglane_lane_acquire(lane, slot)
    slot = rank
    call taglane_lane_publish(lane, 4)
    call taglane_lane_receive(lane, slot)
    call check(slots(1) == left, "what a peer has published")
    call taglane_lane_release(lane)
    call taglane_lane_close(lane)
  end subroutine nothing_is_cached

  subroutine allocations()
    character(len=:), allocatable :: transports
    type(c_ptr) :: address
    logical :: is_shared, busy
    integer :: ierror

    call taglane_worker_transports(worker, transports)
    call taglane_allocate(worker, 2**20, address)
    call taglane_allocation_is_shared(address, is_shared)
    call check(is_shared .eqv. index(transports, "shm") > 0, "memory that peers can map")
    call taglane_deallocate(address)
    call taglane_allocation_is_shared(c_null_ptr, is_shared, ierror)
    call refused(ierror, "did not come from")
    call taglane_worker_progress(taglane_worker(), ierror, busy)
    call check(ierror == TAGLANE_ERROR_STALE .and. .not. (busy .or. is_shared), "flags after errors")
    call taglane_worker_progress(worker)
  end subroutine allocations

  subroutine add(context, message) bind(c)
    type(c_ptr), value :: context
    type(taglane_active_message), intent(in) :: message
    integer(int64), pointer :: total, arguments(:), payload

    call c_f_pointer(context, total)
    call c_f_pointer(message%arguments, arguments, [message%argument_count])
    call c_f_pointer(message%payload, payload)
    total = total + sum(arguments) + payload
  end subroutine add

  subroutine active_messages()
    integer(int64), target, asynchronous :: total
    type(c_funptr) :: handlers(1)
    type(taglane_active) :: active

    total = 0
    handlers(1) = c_funloc(add)
    call taglane_active_open(world, handlers, active, context=c_loc(total))
    call taglane_active_request(active, right, 0, [1_int64, 2_int64], 100_int64 * rank)
    call taglane_active_close(active)
    call check(total == 3 + 100 * left, "a handler")
  end subroutine active_messages

  function share_world(context, own) bind(c) result(code)
    type(c_ptr), value :: context
    type(taglane_worker), value :: own
    integer(c_int) :: code
    type(taglane_comm), pointer :: shared
    type(taglane_comm) :: comm

    call c_f_pointer(context, shared)
    call taglane_worker_world(own, comm)
    call taglane_comm_share(comm, shared, code)
  end function share_world

  ! The module refuses this before the library sees it. With a context, the task gives its own error.
  function make_mistake(context, own) bind(c) result(code)
    type(c_ptr), value :: context
    type(taglane_worker), value :: own
    integer(c_int) :: code
    type(taglane_comm) :: comm
    integer :: values(3)

    values = 0
    call taglane_worker_world(own, comm)
    call taglane_broadcast(comm, values(::2), 0, code)
    if (c_associated(context)) code = taglane_error_set(code, "my task: " // taglane_error_message())
  end function make_mistake

  subroutine progress_thread()
    type(taglane_thread) :: thread
    type(taglane_comm), target :: shared
    type(taglane_outbox) :: outbox
    integer, allocatable :: got(:)
    integer :: total, ierror, i

    call taglane_thread_open(thread)
    call taglane_thread_run(thread, share_world, context=c_loc(shared))
    call taglane_allreduce(shared, 2, total, TAGLANE_REDUCE_SUM)
    call check(total == 2 * ranks, "a shared communicator")
    call taglane_thread_run(thread, make_mistake, ierror)
    call refused(ierror, "`data` is a section that is not contiguous")
    call taglane_thread_run(thread, make_mistake, ierror, context=c_loc(shared))
    call refused(ierror, "my task: `data` is a section")

    call taglane_outbox_open(shared, right, 2**20, outbox)
    call taglane_outbox_send(outbox, [(rank + i, i=1, 50000)], 1)
    call taglane_recv_alloc(shared, left, 1, got)
    call check(size(got) == 50000 .and. got(50000) == left + 50000, "an expression through an outbox")
    call taglane_outbox_flush(outbox)
    call taglane_outbox_close(outbox)
    call taglane_thread_close(thread)
  end subroutine progress_thread
end module memory
