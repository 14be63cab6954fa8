// Package gpuipc runs hier's collectives and messages on the memory of NVIDIA GPUs.
//
// The ranks of a node map each other's memory through CUDA IPC, and each one's
// kernel sums a slice straight from the others' buffers. Only the node's one
// result crosses the host and the network. Where IPC cannot work, the data is
// staged through the host, and [Comm.Explain] says why.
//
// It needs cgo to build, and NVIDIA's driver alone to run. It works in the
// device's primary context, as the CUDA runtime does, so it takes that runtime's
// pointers and streams.
//
// It has run on one GPU that all ranks shared. Calls between two GPUs have run
// only on a stand-in for the driver.
//
// # Streams
//
// Each call takes a [Stream]. It sees the work queued there before it, and work
// queued there afterwards sees its result. Until then its buffers are in use.
//
// A collective blocks the host until the one before it has ended, and every rank has
// made the call. It is then queued whole, between nodes too, and the host goes on.
// A send or a receive likewise blocks the host until its peer has made the matching call.
//
// # Failure
//
// Errors are those of package hier. A failed collective or message breaks its
// communicator on all ranks, but not the hier.Comm that it was made from. If a rank
// fails while a call is queued, the others' streams still end, and floats come out
// as NaN. [Comm.Wait] and the next call then return the error.
package gpuipc
