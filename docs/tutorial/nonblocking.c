// The exchange as most MPI programs have it.

#include <string.h>

#include "faces.h"

static int peers[4];

row *exchange_open(const int neighbours[4]) {
    memcpy(peers, neighbours, sizeof peers);
    make_faces();
    return u;
}

void exchange(void) {
    MPI_Request requests[8];
    for (int side = WEST; side <= NORTH; side++) {
        MPI_Irecv(halo[side], 1, face[side], peers[side], side ^ 1, MPI_COMM_WORLD, &requests[side]);
    }
    for (int side = WEST; side <= NORTH; side++) {
        MPI_Isend(edge[side], 1, face[side], peers[side], side, MPI_COMM_WORLD, &requests[4 + side]);
    }
    MPI_Waitall(8, requests, MPI_STATUSES_IGNORE);
}

void exchange_close(void) {
    free_faces();
}
