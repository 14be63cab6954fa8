// More thread-local data than a thread's usual stack has room for.
__thread char large[16 << 20];
