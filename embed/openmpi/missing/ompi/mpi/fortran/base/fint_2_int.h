/* Open MPI's op.h includes a header of this name that is not installed, for this one macro. */
#define OMPI_INT_2_FINT(value) ((MPI_Fint)(value))
