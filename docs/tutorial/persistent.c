// The exchange with persistent requests, which is still plain MPI.

#include "faces.h"

static MPI_Request requests[8];

row *exchange_open(const int peers[4]) {
    make_faces();
    for (int side = WEST; side <= NORTH; side++) {
        MPI_Recv_init(halo[side], 1, face[side], peers[side], side ^ 1, MPI_COMM_WORLD, &requests[side]);
        MPI_Send_init(edge[side], 1, face[side], peers[side], side, MPI_COMM_WORLD, &requests[4 + side]);
    }
    return u;
}

void exchange(void) {
    MPI_Startall(8, requests);
    MPI_Waitall(8, requests, MPI_STATUSES_IGNORE);
}

void exchange_close(void) {
    for (int i = 0; i < 8; i++) MPI_Request_free(&requests[i]);
    free_faces();
}
