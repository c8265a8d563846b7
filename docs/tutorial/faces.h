// The field and its faces, for the two exchanges that use MPI.
#ifndef FACES_H
#define FACES_H

#include <mpi.h>

#include "stencil.h"

static row u[NJ + 2];

// On each side: the cells to send, the halo to fill, and their shape.
static double *const edge[4] = {u[1][1], u[1][NI], u[1][1], u[NJ][1]};
static double *const halo[4] = {u[1][0], u[1][NI + 1], u[0][1], u[NJ + 1][1]};
static MPI_Datatype face[4];

static void make_faces(void) {
    for (int side = WEST; side <= NORTH; side++) {
        if (side <= EAST) {
            MPI_Type_vector(NJ, NK, (NI + 2) * NK, MPI_DOUBLE, &face[side]);
        } else {
            MPI_Type_contiguous(NI * NK, MPI_DOUBLE, &face[side]);
        }
        MPI_Type_commit(&face[side]);
    }
}

static void free_faces(void) {
    for (int side = WEST; side <= NORTH; side++) MPI_Type_free(&face[side]);
}

#endif
