! Reductions on Fortran's own types, and an Alltoall. BINDING is 0 for mpif.h, 1 for mpi and 2 for mpi_f08.
program sums
#if BINDING == 1
  use mpi
#elif BINDING == 2
  use mpi_f08
#endif
  implicit none
#if BINDING == 0
  include 'mpif.h'
#endif
  integer, parameter :: n = 6000
  integer :: status, rank, i
  real(8) :: sent(2, n), swapped(2, n), best(2)
  integer(2) :: shorts(n)
  complex(8) :: waves(n)
  logical :: flags(n), any_flag(n)

  call MPI_Init(status)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, status)
  sent = rank + 1
  shorts = int(rank, 2)
  waves = cmplx(1, rank, 8)
  flags = [(mod(i, 3) == rank, i = 1, n)]
  best = [10 - rank, rank]

  call MPI_Alltoall(sent, n, MPI_REAL8, swapped, n, MPI_REAL8, MPI_COMM_WORLD, status)
  call MPI_Allreduce(MPI_IN_PLACE, sent, 2 * n, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, status)
  call MPI_Allreduce(MPI_IN_PLACE, shorts, n, MPI_INTEGER2, MPI_MAX, MPI_COMM_WORLD, status)
  call MPI_Allreduce(MPI_IN_PLACE, waves, n, MPI_COMPLEX16, MPI_SUM, MPI_COMM_WORLD, status)
  call MPI_Allreduce(flags, any_flag, n, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, status)
  call MPI_Allreduce(MPI_IN_PLACE, best, 1, MPI_2DOUBLE_PRECISION, MPI_MINLOC, MPI_COMM_WORLD, status)
  call MPI_Barrier(MPI_COMM_WORLD, status)

  if (swapped(1, 1) /= 1 .or. swapped(2, n) /= 2 .or. any(sent /= 3) .or. any(shorts /= 1)) error stop 'numbers'
  if (any(waves /= (2, 1)) .or. any(best /= [9, 1])) error stop 'pairs'
  if (any(any_flag .neqv. [(mod(i, 3) < 2, i = 1, n)])) error stop 'flags'
  call MPI_Finalize(status)
end
