! Runs every case. With an argument it makes a mistake instead, in a call that has no `ierror`.
program cases
  use collectives, only: test_collectives
  use harness, only: join, rank, worker, world
  use memory, only: test_memory
  use messages, only: test_messages
  use taglane, only: taglane_send, taglane_version, taglane_worker_close
  implicit none (type, external)

  call join()
  if (command_argument_count() > 0) call taglane_send(world, 1, 1000, 0)
  call test_messages()
  call test_collectives()
  call test_memory()
  call taglane_worker_close(worker)
  if (rank == 0) print "(2a)", "passed with taglane ", taglane_version()
end program cases
