# Build the program first, as docs/launching.md shows. A rank needs no library and no /dev/shm.
FROM scratch
COPY allreduce /allreduce
USER 65534
ENTRYPOINT ["/allreduce"]
