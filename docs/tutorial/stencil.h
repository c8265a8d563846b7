// What stencil.c needs of a halo exchange. Each step of the tutorial is one file that provides it.
#ifndef STENCIL_H
#define STENCIL_H

// A rank has NI by NJ columns of NK cells, and a halo of one column on each side.
enum { NK = 40, NI = 20, NJ = 20 };
enum { WEST, EAST, SOUTH, NORTH };

typedef double row[NI + 2][NK];

// Gives the field, of NJ + 2 rows, whose halos `exchange` fills from these ranks.
row *exchange_open(const int neighbours[4]);
void exchange(void);
void exchange_close(void);

#endif
