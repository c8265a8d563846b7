/* How many nonblocking sends arrive while their sender makes no call: plain MPI, ranks 0 and 1.
 * The first case is the pair's first message. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { AWAY_US = 600000, MOST = 12 };

static const struct {
    int count, len;
} CASES[] = {{1, 8}, {MOST, 64}, {1, 40000}, {MOST, 40000}, {MOST, 120000}, {1, 1 << 20}};

int main(int argc, char **argv) {
    int rank;
    char *bytes = calloc(1, 1 << 20);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (size_t n = 0; rank < 2 && n < sizeof CASES / sizeof *CASES; n++) {
        int count = CASES[n].count, len = CASES[n].len, arrived = 0;
        MPI_Request requests[MOST];
        double start = MPI_Wtime();
        for (int i = 0; i < count; i++) {
            if (rank == 0) MPI_Isend(bytes, len, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &requests[i]);
            if (rank == 1) MPI_Recv(bytes, len, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            arrived += MPI_Wtime() - start < AWAY_US / 2e6;
        }
        if (rank == 0) usleep(AWAY_US);
        for (int i = 0; rank == 0 && i < count; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        if (rank == 1) printf("%2d of %2d x %7d bytes%s\n", arrived, count, len, n ? "" : ", first");
        for (int i = 0; i < 40; i++)
            MPI_Sendrecv_replace(bytes, 1, MPI_BYTE, !rank, 2, !rank, 2, MPI_COMM_WORLD,
                                 MPI_STATUS_IGNORE);
    }
    free(bytes);
    return MPI_Finalize();
}
