module messages
  use, intrinsic :: iso_fortran_env, only: int8, int16, int64, real32, real64
  use harness
  use taglane
  implicit none (type, external)
  private
  public :: test_messages

  type :: particle
    real(real64) :: position(3)
    integer(int16) :: charge
    integer :: id
  end type particle

contains

  subroutine test_messages()
    call any_type_and_rank()
    call random_sections()
    call parts_of_elements()
    call requests()
    call unknown_lengths()
    call a_shortage_loses_no_message(100)
    call a_shortage_loses_no_message(100000)
    call settings()
    call mistakes()
  end subroutine test_messages

  subroutine any_type_and_rank()
    complex(real32) :: z
    character(len=5) :: word
    logical :: flags(2)
    integer(int8) :: many(2, 1, 2, 1, 2, 1, 2, 1, 2), got(40)
    type(particle) :: particles(2)
    type(taglane_status) :: status

    call taglane_sendrecv(world, cmplx(rank, 7), right, 1, z, left, 1)
    call check(nint(z%re) == left .and. nint(z%im) == 7, "a complex expression")
    call taglane_sendrecv(world, "hello", right, 1, word, left, 1)
    call check(word == "hello", "a string")
    call taglane_sendrecv(world, [.true., .false.], right, 1, flags, left, 1)
    call check(flags(1) .and. .not. flags(2), "logicals")
    call taglane_sendrecv(world, [particle(0, 1, rank), particle(1, 2, 9)], right, 1, particles, left, 1)
    call check(all(particles%id == [left, 9]), "a derived type")
    many = int(rank, int8)
    got = -1
    call taglane_sendrecv(world, many, right, 2, got, left, TAGLANE_ANY, status)
    call check(all(got(:32) == left) .and. all(got(33:) == -1), "nine dimensions")
    call check(status%tag == 2 .and. taglane_count(status, got) == 32, "the count")
    call check(taglane_count(status, word) == -1, "a count that is not whole")
    call taglane_sendrecv(world, got(5:4), right, 1, got(9:1:2), left, 1, status)
    call check(status%len == 0, "empty sections")
  end subroutine any_type_and_rank

  ! Sections of either direction, short and long, against Fortran's own assignment. Every rank draws
  ! the same ones. The stack is overwritten between start and wait, which would spoil a temporary.
  subroutine random_sections()
    integer, parameter :: n = 40
    integer, allocatable, asynchronous :: out(:, :, :), in(:, :, :)
    integer, allocatable :: theirs(:, :, :), expected(:, :, :)
    integer :: a(3), b(3), s(3), c(3), d(3), t(3), extents(3), round, i
    integer(int64) :: seed
    type(taglane_request) :: pair(2)

    allocate (out(-2:n - 3, n, 0:n - 1), in(n, n, n), theirs(-2:n - 3, n, 0:n - 1), expected(n, n, n))
    out(:, :, :) = reshape([(i * ranks + rank, i=1, n**3)], shape(out))
    theirs(:, :, :) = out - rank + left
    seed = 1
    do round = 1, 200
      do i = 1, 3
        extents(i) = merge(n, 1 + draw(n / 2), draw(3) == 0)
        call choose(lbound(out, i), extents(i), a(i), b(i), s(i))
        call choose(1, extents(i), c(i), d(i), t(i))
      end do
      in(:, :, :) = -1
      expected(:, :, :) = -1
      expected(c(1):d(1):t(1), c(2):d(2):t(2), c(3):d(3):t(3)) = &
          theirs(a(1):b(1):s(1), a(2):b(2):s(2), a(3):b(3):s(3))
      call taglane_isend(world, out(a(1):b(1):s(1), a(2):b(2):s(2), a(3):b(3):s(3)), right, 3, pair(1))
      call taglane_irecv(world, in(c(1):d(1):t(1), c(2):d(2):t(2), c(3):d(3):t(3)), left, 3, pair(2))
      call scribble()
      call taglane_wait_all(pair)
      call check(all(in == expected), "a section")
    end do

  contains

    integer function draw(limit)
      integer, intent(in) :: limit

      seed = modulo(seed * 48271, 2147483647_int64)
      draw = int(modulo(seed, int(limit, int64)))
    end function draw

    subroutine choose(lowest, extent, first, last, step)
      integer, intent(in) :: lowest, extent
      integer, intent(out) :: first, last, step

      step = 1 + draw(min(3, n / extent))
      first = lowest + draw(n - (extent - 1) * step)
      last = first + (extent - 1) * step
      if (draw(4) > 0) return
      last = first
      first = first + (extent - 1) * step
      step = -step
    end subroutine choose
  end subroutine random_sections

  subroutine scribble()
    integer, volatile :: junk(8000)
    integer, allocatable, volatile :: heap(:)

    junk = -7
    allocate (heap(12), source=-7)
  end subroutine scribble

  ! These have strides that are no multiple of their elements, and tempt a compiler to copy.
  subroutine parts_of_elements()
    type(particle), asynchronous :: out(3, 4), in(3, 4)
    complex(real64), asynchronous :: z(3), w(3)
    character(len=4), asynchronous :: names(2), copies(2)
    type(taglane_request) :: list(6)
    integer :: i

    out = particle(0, 0, 0)
    in = particle(1, 2, 3)
    w = 0
    copies = "...."
    call taglane_send_init(world, out(1:3:2, :)%id, right, 4, list(1))
    call taglane_recv_init(world, in(2:3, :)%id, left, 4, list(2))
    call taglane_send_init(world, z%im, right, 5, list(3))
    call taglane_recv_init(world, w%re, left, 5, list(4))
    call taglane_send_init(world, names(:) (2:3), right, 6, list(5))
    call taglane_recv_init(world, copies(:) (3:4), left, 6, list(6))
    out%id = reshape([(100 * rank + i, i=1, 12)], shape(out))
    z = cmplx(0, [1, 2, 3], real64)
    names = ["abcd", "efgh"]
    call scribble()
    call taglane_start_all(list)
    call taglane_wait_all(list)
    call check(all(in(2:3, :)%id == out(1:3:2, :)%id + 100 * (left - rank)), "a component")
    call check(all(in(1, :)%id == 3) .and. all(in%charge == 2), "the other components")
    call check(all(nint(real(w)) == [1, 2, 3]) .and. all(nint(aimag(w)) == 0), "a complex part")
    call check(all(copies == ["..bc", "..fg"]), "substrings")
    do i = 1, size(list)
      call taglane_request_free(list(i))
    end do
  end subroutine parts_of_elements

  subroutine requests()
    integer, asynchronous :: values(3)
    type(taglane_request) :: list(5)
    type(taglane_status) :: statuses(3), status
    type(taglane_message) :: message
    integer :: i, found, indices(3), ierror
    logical :: done

    do i = 1, 3
      call taglane_irecv(world, values(i), left, 10 + i, list(2 * i - 1))
    end do
    call taglane_test(list(1), done)
    call check(.not. done, "a test before the send")
    call taglane_wait_any(list, found, status, ierror, timeout_ns=1000_int64)
    call check(ierror == TAGLANE_ERROR_TIMEOUT .and. found == 0, "a timeout")
    call taglane_barrier(world)
    call taglane_send(world, 22, right, 12, mode=TAGLANE_MODE_SYNCHRONOUS)
    call taglane_wait_any(list, found, status)
    call check(found == 3 .and. status%tag == 12 .and. list(3)%id == 0, "places count from 1")
    call taglane_barrier(world)
    call taglane_send(world, 33, right, 13)
    call taglane_wait_some(list(1:5:2), found, indices, statuses)
    call check(found == 1 .and. indices(1) == 3 .and. list(5)%id == 0, "a section of requests")
    call check(all(values(2:) == [22, 33]) .and. statuses(1)%source == left, "their messages")
    call taglane_cancel(list(1))
    call taglane_wait(list(1), status)
    call taglane_wait_any(list, found)
    call check(status%cancelled /= 0 .and. found == 0, "none is left")

    call taglane_send(world, [1, 2], right, TAGLANE_RUNTIME_TAGS - 1)
    call taglane_mprobe(world, left, TAGLANE_RUNTIME_TAGS - 1, message, status)
    call taglane_mrecv(message, values(:taglane_count(status, values)))
    call check(all(values == [1, 2, 33]), "a matched probe")
  end subroutine requests

  subroutine unknown_lengths()
    real(real64), allocatable :: numbers(:)
    integer(int64), allocatable :: words(:)
    character(len=:), allocatable :: text
    type(taglane_status) :: status
    integer :: ierror

    call taglane_send(world, [1.0_real64, 2.0_real64, 3.0_real64], right, 20)
    call taglane_send(world, "", right, 21)
    call taglane_send(world, "a string", right, 22)
    call taglane_send(world, "too long", right, 23)
    call taglane_send(world, [0, 0, 7], right, 24)
    call taglane_recv_alloc(world, left, 20, numbers, status, ierror, limit=16_int64)
    call check(ierror == TAGLANE_ERROR_TOO_LONG .and. status%len == 24, "a message over the limit")
    call check(.not. allocated(numbers), "nothing is allocated for it")
    call taglane_recv_alloc(world, left, TAGLANE_ANY, numbers)
    call check(size(numbers) == 3 .and. nint(sum(numbers)) == 6, "an allocatable array")
    call taglane_recv_alloc(world, left, TAGLANE_ANY, numbers, status)
    call check(size(numbers) == 0 .and. status%tag == 21, "an empty one")
    call taglane_recv_alloc(world, left, TAGLANE_ANY, text)
    call check(text == "a string" .and. len(text) == 8, "an allocatable string")
    call taglane_recv_alloc(world, left, TAGLANE_ANY, text, ierror=ierror, limit=4_int64, &
        if_longer=TAGLANE_DROP_LONGER)
    call check(ierror == TAGLANE_ERROR_TOO_LONG, "a message that is dropped")
    call taglane_recv_alloc(world, left, TAGLANE_ANY, words, ierror=ierror)
    call refused(ierror, "12 bytes is no whole number of 8-byte elements")
    call check(all(transfer(words, [0]) == [0, 0, 7, 0]), "all of its bytes")
  end subroutine unknown_lengths

  subroutine a_shortage_loses_no_message(n)
    integer, intent(in) :: n
    integer, allocatable, asynchronous :: sent(:)
    integer, allocatable :: numbers(:)
    character(len=:), allocatable :: text
    type(taglane_request) :: sends(2)
    type(taglane_status) :: status
    integer :: ierror, i

    allocate (sent(n))
    do i = 1, n
      sent(i) = i + rank
    end do
    call taglane_isend(world, sent, right, 25, sends(1))
    call taglane_isend(world, sent(:2), right, 26, sends(2))
    unavailable = taglane_bytes(sent)
    call taglane_recv_alloc(world, left, TAGLANE_ANY, numbers, status, ierror)
    call check(ierror == TAGLANE_ERROR_EXHAUSTED .and. .not. allocated(numbers), "no array")
    call check(status%tag == 25 .and. status%len == unavailable, "the message that found no room")
    call taglane_recv_alloc(world, left, TAGLANE_ANY, text, ierror=ierror)
    call check(ierror == TAGLANE_ERROR_EXHAUSTED .and. .not. allocated(text), "no string")
    unavailable = -1
    call taglane_recv_alloc(world, left, TAGLANE_ANY, numbers, status)
    call check(status%tag == 25 .and. size(numbers) == n, "it has kept its place")
    call check(all(numbers - left == sent - rank), "and its bytes")
    call taglane_recv_alloc(world, left, 26, numbers)
    call taglane_wait_all(sends)
    call taglane_recv_alloc(world, TAGLANE_NULL_RANK, 0, text)
    call check(len(text) == 0, "a message from nobody")
  end subroutine a_shortage_loses_no_message

  subroutine settings()
    type(taglane_setting), allocatable :: list(:)
    integer :: ierror, i, found

    call taglane_settings_list(list, settings=["TAGLANE_EAGER_LIMIT=2048 "])
    found = 0
    do i = 1, size(list)
      call check(len(list(i)%accepts) > 0 .and. len(list(i)%help) > 0, "a setting's description")
      if (list(i)%name == "TAGLANE_EAGER_LIMIT" .and. list(i)%value == "2KiB") found = found + 1
      if (list(i)%name == "TAGLANE_TRACE" .and. list(i)%value == "") found = found + 1
    end do
    call check(found == 2, "a setting that is set, and one that is not")
    call taglane_settings_list(list, ierror, settings=["TAGLANE_SPIN=soon"])
    call check(ierror == TAGLANE_ERROR_SETTINGS .and. .not. allocated(list), "a wrong setting")
  end subroutine settings

  subroutine mistakes()
    integer :: ierror, values(4)
    type(taglane_request) :: list(2)
    type(taglane_status) :: statuses(1)
    type(taglane_counters) :: counters
    character(len=:), allocatable :: report

    values = 0
    call send_assumed_size(values)
    call taglane_send(world, values, -1, 1, ierror)
    call refused(ierror, "rank -1")
    call taglane_wait_all(list, statuses, ierror)
    call refused(ierror, "`statuses` has 1 entries, and needs 2")
    call taglane_barrier(taglane_comm(), ierror)
    call check(ierror == TAGLANE_ERROR_STALE, "a null handle")
    call taglane_sendrecv(world, values, right, 1, values(1), left, 1, statuses(1), ierror)
    call check(ierror == TAGLANE_ERROR_TRUNCATED .and. statuses(1)%len == 16, "truncation")
    call check(taglane_error_rank() == TAGLANE_NULL_RANK, "nobody is blamed")
    call taglane_worker_counters(worker, counters, ierror, transport="carrier pigeon ")
    call refused(ierror, '"carrier pigeon"')
    call taglane_worker_counters(worker, counters)
    call taglane_worker_report(worker, report)
    call check(counters%received_messages > 200 .and. index(report, "rank") > 0, "diagnosis")

  contains

    subroutine send_assumed_size(array)
      ! allow(assumed-size)
      integer, intent(in) :: array(*)

      call taglane_send(world, array, right, 1, ierror)
      call refused(ierror, "assumed-size")
    end subroutine send_assumed_size
  end subroutine mistakes
end module messages
