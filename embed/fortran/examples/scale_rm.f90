! The halo exchange of the weather model SCALE-RM: five fields of real(real64), with k fastest, halos
! of two cells and corners. Every cell is checked after each of a few steps. Further exchanges are then
! timed back to back, since the loops between two exchanges change how long the second takes.
!
!     gfortran scale_rm.f90 -o scale_rm $(pkg-config --cflags --libs taglane-fortran)
!     taglane run -n 9 -- ./scale_rm [TIMED-EXCHANGES]
program scale_rm
  use, intrinsic :: iso_fortran_env, only: int64, real64
  use taglane
  implicit none (type, external)

  ! KMAX, IMAX and JMAX of three of the model's test cases.
  integer, parameter :: shapes(3, 3) = reshape([36, 45, 45, 128, 32, 32, 40, 20, 20], [3, 3])
  integer, parameter :: halo = 2, variables = 5, steps = 2
  type(taglane_worker) :: worker
  type(taglane_comm) :: world
  type(taglane_cartesian) :: grid
  integer :: rank, ranks, place(2), west_east(2), south_north(2), timed, n
  character(len=16) :: argument

  call get_command_argument(1, argument)
  timed = 10
  if (argument /= "") read (argument, *) timed

  call taglane_worker_open(worker)
  call taglane_worker_world(worker, world)
  call taglane_comm_rank(world, rank)
  call taglane_comm_size(world, ranks)
  call taglane_cartesian_create(ranks, [0, 0], [.true., .true.], grid)
  call taglane_cartesian_coordinates(grid, rank, place)
  call taglane_cartesian_neighbours(grid, rank, 1, west_east)
  call taglane_cartesian_neighbours(grid, rank, 2, south_north)
  do n = 1, size(shapes, 2)
    call run(shapes(1, n), shapes(2, n), shapes(3, n), max(timed, 1))
  end do
  call taglane_worker_close(worker)

contains

  subroutine run(kmax, imax, jmax, timed)
    integer, intent(in) :: kmax, imax, jmax, timed
    real(real64), allocatable, target :: state(:, :, :, :)
    type(taglane_halo) :: plan
    integer(int64) :: wrong, start, finish, rate, levels(kmax + 2 * halo)
    real(real64) :: times(timed)
    integer :: is, ie, js, je, step, v, i, j, k

    is = halo + 1
    ie = halo + imax
    js = halo + 1
    je = halo + jmax
    allocate (state(kmax + 2 * halo, ie + halo, je + halo, variables), source=0.0_real64)
    call taglane_halo_open(world, lbound(state(:, :, :, 1)), ubound(state(:, :, :, 1)), &
        [taglane_split(2, is, ie, halo, west_east), taglane_split(3, js, je, halo, south_north)], &
        [(taglane_field_of(state(:, :, :, v)), v=1, variables)], 1, plan, reach=2)

    levels = [(k, k=0, size(levels) - 1)]
    wrong = 0
    do step = 1, steps
      do v = 1, variables
        do j = js, je
          do i = is, ie
            state(:, i, j, v) = real(foot(i, j, imax, jmax, step * variables + v) + levels, real64)
          end do
        end do
      end do
      call taglane_halo_exchange(plan)
      do v = 1, variables
        do j = 1, je + halo
          do i = 1, ie + halo
            wrong = wrong + count(int(state(:, i, j, v), int64) /= &
                foot(i, j, imax, jmax, step * variables + v) + levels)
          end do
        end do
      end do
    end do
    do step = 1, timed
      call taglane_barrier(world)
      call system_clock(start, rate)
      call taglane_halo_exchange(plan)
      call system_clock(finish)
      times(step) = 1e6_real64 * real(finish - start, real64) / real(rate, real64)
    end do
    call taglane_halo_close(plan)

    call taglane_allreduce(world, output=wrong, operation=TAGLANE_REDUCE_SUM)
    if (wrong /= 0) error stop "some cells are wrong"
    if (rank == 0) then
      print "(2(i0, ' x '), i0, ': every cell is right; ', f0.1, ' us for an exchange')", &
          kmax, imax, jmax, median(times)
    end if
  end subroutine run

  ! The value at the foot of a column, from its place in the whole periodic domain.
  pure integer(int64) function foot(i, j, imax, jmax, stamp)
    integer, intent(in) :: i, j, imax, jmax, stamp
    integer :: x, y

    x = modulo(place(1) * imax + i - halo - 1, grid%shape(1) * imax)
    y = modulo(place(2) * jmax + j - halo - 1, grid%shape(2) * jmax)
    foot = ((stamp * 4096_int64 + y) * 4096 + x) * 256
  end function foot

  pure real(real64) function median(values)
    real(real64), intent(in) :: values(:)
    integer :: i

    median = minval(values, [(count(values <= values(i)) > size(values) / 2, i=1, size(values))])
  end function median
end program scale_rm
