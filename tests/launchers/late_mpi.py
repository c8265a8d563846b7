"""Opens a worker, and loads MPI only then: late_mpi.py TAGLANE-LIBRARY MPI-LIBRARY."""

import ctypes
import sys


def main() -> None:
    taglane = ctypes.CDLL(sys.argv[1])
    taglane.taglane_error_message.restype = ctypes.c_char_p

    def check(code: int) -> None:
        if code != 0:
            sys.exit(f"error {code}: {taglane.taglane_error_message().decode()}")

    first, second = ctypes.c_uint64(), ctypes.c_uint64()
    check(taglane.taglane_worker_open(None, ctypes.byref(first)))
    mpi = ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
    check(mpi.MPI_Init(None, None))
    check(taglane.taglane_worker_open(None, ctypes.byref(second)))
    check(mpi.MPI_Finalize())
    for worker in (first, second):
        check(taglane.taglane_worker_close(ctypes.byref(worker)))
    print("both have run")


if __name__ == "__main__":
    main()
