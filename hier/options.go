package hier

import (
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
)

// An Option changes a setting for [Init], [Comm.Dup], [Comm.Shrink] or [Comm.Grow]. An option beats the
// environment, which beats the settings file. Unless it says otherwise, an option
// that some ranks give applies to all, and two different values are an error.
type Option func(*config.Options)

// WithSetting gives any setting a value, written as in the environment:
//
//	hier.WithSetting("HIER_CHUNK", "256k")
//
// `hiercoll env` lists the settings.
func WithSetting(name, value string) Option { return config.Set(name, value) }

// WithLogger sends this rank's log to logger, whose own level replaces HIER_LOG.
func WithLogger(logger *zap.Logger) Option {
	return func(o *config.Options) { o.Logger = logger }
}

// WithRank starts this rank without a launcher. Rank 0 listens at addr, a host:port.
func WithRank(rank, size int, addr string) Option {
	return func(o *config.Options) {
		config.Set(config.Rank, strconv.Itoa(rank))(o)
		config.Set(config.Size, strconv.Itoa(size))(o)
		config.Set(config.Addr, addr)(o)
	}
}

// WithToken sets the job's secret. It is never sent, so every rank must give it.
// A job with none takes its key from the launcher, or from the file ~/.hiercoll/key.
func WithToken(secret string) Option { return config.Set(config.Token, secret) }

// WithNode labels this rank's node. Ranks with different labels use the network.
func WithNode(label string) Option { return config.Set(config.Node, label) }

// WithInterface names the network interface, subnet or RDMA port that this rank uses.
func WithInterface(name string) Option { return config.Set(config.Iface, name) }

// WithSharedMemory turns shared memory on or off. Off, the ranks of a node use the network too.
func WithSharedMemory(on bool) Option { return config.Set(config.SHM, strconv.FormatBool(on)) }

// WithLeaders sets how many ranks of each node carry network traffic.
func WithLeaders(n int) Option { return config.Set(config.Leaders, strconv.Itoa(n)) }

// WithTimeout sets how long a call waits for a live but absent rank. Zero is for ever.
func WithTimeout(d time.Duration) Option { return config.Set(config.Timeout, d.String()) }

// WithReproducible makes the bits of a sum depend only on the ranks' inputs and
// their number: not on the layout, the transport or the length of the message.
func WithReproducible(on bool) Option { return config.Set(config.Reproducible, strconv.FormatBool(on)) }

// WithCompression rounds what large sums of floats send between nodes, to "bf16" or "int8". The default is "off".
// It applies to Sum and Avg from 64 KiB up, in Allreduce, Reduce, ReduceScatter and ReduceScatterV. All ranks still get the same bits.
// A float64 crosses with the range of a float32, and past that it is no longer finite.
func WithCompression(codec string) Option { return config.Set(config.Compress, codec) }

// WithAlgorithm forces the algorithm of a collective, for all sizes or by size:
//
//	hier.WithAlgorithm("allreduce", "ring")
//	hier.WithAlgorithm("bcast", "binomial:0-64k,chain")
func WithAlgorithm(collective, choice string) Option { return config.SetAlgorithm(collective, choice) }
