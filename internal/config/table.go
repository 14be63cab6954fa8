// Package config reads hiercoll's settings. One table drives the parser,
// `hiercoll env`, the flags of `hiercoll run` and docs/settings.md.
package config

import (
	"math"
	"strings"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
)

// Limits on what the settings may ask for.
const (
	MaxRanks   = 16384 // a rank must fit a signature's Root
	MaxLeaders = 8
	// MaxConnections is for TCP, from one node to another.
	MaxConnections = 32
	MinChunk       = 64
	MaxChunk       = 1 << 20
	MaxSmall       = 128 << 10
)

// Auto is the value of a number that the library is to choose.
const Auto = -1

// NewRank is the HIER_RANK of a process that is to join a running job.
const NewRank = "new"

// The names of the settings.
const (
	Rank          = "HIER_RANK"
	Size          = "HIER_SIZE"
	Addr          = "HIER_ADDR"
	Join          = "HIER_JOIN"
	Token         = "HIER_TOKEN"
	Encrypt       = "HIER_ENCRYPT"
	Node          = "HIER_NODE"
	SHM           = "HIER_SHM"
	SocketDir     = "HIER_SOCKET_DIR"
	GPUIPC        = "HIER_GPU_IPC"
	GPUDirect     = "HIER_GPU_DIRECT"
	Net           = "HIER_NET"
	Iface         = "HIER_IFACE"
	Ports         = "HIER_PORTS"
	RDMAPorts     = "HIER_RDMA_PORTS"
	ServiceLevel  = "HIER_RDMA_SERVICE_LEVEL"
	TrafficClass  = "HIER_RDMA_TRAFFIC_CLASS"
	Leaders       = "HIER_LEADERS"
	Connections   = "HIER_CONNECTIONS"
	Compress      = "HIER_COMPRESS"
	Allreduce     = "HIER_ALLREDUCE"
	Reduce        = "HIER_REDUCE"
	Bcast         = "HIER_BCAST"
	Allgather     = "HIER_ALLGATHER"
	ReduceScatter = "HIER_REDUCE_SCATTER"
	Linear        = "HIER_LINEAR"
	Reproducible  = "HIER_REPRODUCIBLE"
	MPI           = "HIER_MPI"
	Small         = "HIER_SMALL"
	Chunk         = "HIER_CHUNK"
	Timeout       = "HIER_TIMEOUT"
	HostTimeout   = "HIER_HOST_TIMEOUT"
	SlowRank      = "HIER_SLOW_RANK"
	Restarts      = "HIER_RESTARTS"
	Log           = "HIER_LOG"
	Trace         = "HIER_TRACE"
	File          = "HIER_CONFIG"
)

// AlgorithmSettings names the setting that forces each collective's algorithm.
var AlgorithmSettings = map[call.Kind]string{
	call.Allreduce: Allreduce, call.Reduce: Reduce, call.Bcast: Bcast,
	call.Allgather: Allgather, call.ReduceScatter: ReduceScatter,
}

// Values are the settings, parsed.
type Values struct {
	Rank, Size                 int  // Auto when not given
	IsNew                      bool // the rank is NewRank
	Join                       []string
	Addr, Token, Node          string
	SHM, Linear                bool
	GPUIPC                     bool
	Encrypt                    string // On, Off or "auto"
	SocketDir, Net, Iface      string
	Ports                      PortRange
	RDMAPorts, GPUDirect       string
	ServiceLevel, TrafficClass int
	Leaders, Small, Chunk      int
	Connections                int
	Compress                   string // Off, or the name of a kernel.Codec
	SlowRank, Restarts         int
	Algorithms                 [call.NumKinds]Choices
	Reproducible               bool
	MPI                        string        // All, None or "auto"
	Timeout, HostTimeout       time.Duration // see HostLimit
	Log, TracePath, FilePath   string
}

// A Scope says whom a setting applies to.
type Scope uint8

// The scopes.
const (
	Own     Scope = iota // this rank
	JobWide              // all ranks, even if given to only some
	Secret               // all ranks must be given it, since it is never sent or shown
)

// A Setting is one row of the table.
type Setting struct {
	Name    string
	Scope   Scope
	Default string
	// AtInit marks a setting that Dup cannot change.
	AtInit  bool
	Meaning string
	parse   parser
}

// Table lists every setting.
var Table = []Setting{
	{Rank, Own, "", true, "This process's rank, from 0. Launchers give it. `new` joins a running job at `HIER_JOIN`.",
		rank},
	{Size, JobWide, "", true, "The number of ranks, 16384 at most. Launchers give it.",
		number(1, MaxRanks, func(v *Values) *int { return &v.Size })},
	{Restarts, Own, "", true, "How often the job has been restarted. `hiercoll run` gives it.",
		number(0, math.MaxInt32, func(v *Values) *int { return &v.Restarts })},
	{Addr, Own, "", true, "Where rank 0 listens: `host:port`, or `@name` for a job on one machine.",
		rootAddress},
	{Join, Own, "", true, "Where a running job takes in new ranks: addresses like that of `HIER_ADDR`, with commas. A rank listens at the first one's port, and a new one tries all.",
		joinAddresses},
	{Token, Secret, "", true, "The job's secret. It is never sent, logged or shown. Unset: the launcher's, or that in `~/.hiercoll/key`.",
		text(func(v *Values) *string { return &v.Token })},
	{Encrypt, JobWide, "auto", true, "`auto` puts TLS on the TCP links that leave private networks, and `on` on all. One rank's `on` holds for the job, and `off` only between ranks that both have it.",
		onOffOr("auto", func(v *Values) *string { return &v.Encrypt })},
	{Node, Own, "", true, "A label. Ranks with different labels count as being on different nodes.",
		text(func(v *Values) *string { return &v.Node })},
	{SHM, JobWide, "on", false, "`off` maps no segment, so the ranks of a node use the network too.",
		onOff(func(v *Values) *bool { return &v.SHM })},
	{SocketDir, JobWide, "", true, "A directory through which containers with separate networks share memory.",
		text(func(v *Values) *string { return &v.SocketDir })},
	{GPUIPC, JobWide, "on", false, "`off` stages GPU memory through the host, in place of CUDA IPC.",
		onOff(func(v *Values) *bool { return &v.GPUIPC })},
	{GPUDirect, JobWide, "on", false, "`off` turns GPUDirect RDMA off. `force` tries it even where no port is near the GPU.",
		onOffOr(Force, func(v *Values) *string { return &v.GPUDirect })},
	{Net, JobWide, "auto", false, "The transport between nodes: `auto`, `tcp`, `verbs`, or `mpi` in an MPI program.",
		oneOf(func(v *Values) *string { return &v.Net }, "auto", "tcp", "verbs", NetMPI)},
	{Iface, Own, "", true, "The interface (`eth1`), subnet (`10.1.0.0/16`) or RDMA ports (`mlx5_0:1`) to use. Unset: the one that reaches rank 0.",
		text(func(v *Values) *string { return &v.Iface })},
	{Ports, JobWide, "", true, "The TCP ports that ranks may listen on, for firewalls: `30000-30100`. A rank needs 2. Unset: any free ones.",
		portRange},
	{RDMAPorts, Own, "", true, "The RDMA ports to use (`mlx5_0,mlx5_2:1`), or `auto` for the fastest that work. Unset: `HIER_IFACE` guides the choice.",
		text(func(v *Values) *string { return &v.RDMAPorts })},
	{ServiceLevel, Own, "0", true, "The service level of RDMA packets, 0 to 15.",
		number(0, 15, func(v *Values) *int { return &v.ServiceLevel })},
	{TrafficClass, Own, "0", true, "The traffic class of RoCE packets, 0 to 255. It is four times the DSCP, plus the ECN bits.",
		number(0, 255, func(v *Values) *int { return &v.TrafficClass })},
	{Leaders, JobWide, "auto", false, "How many ranks of a node carry network traffic, 1 to 8.",
		orAuto(number, 1, MaxLeaders, func(v *Values) *int { return &v.Leaders })},
	{Connections, JobWide, "auto", false, "How many TCP connections carry a node's data to another node, 1 to 32. `auto` takes several where a trial finds that faster.",
		orAuto(number, 1, MaxConnections, func(v *Values) *int { return &v.Connections })},
	{Compress, JobWide, "off", false, "`bf16` or `int8` rounds what large sums of floats send between nodes.",
		compression},
	algorithmSetting(call.Allreduce),
	algorithmSetting(call.Reduce),
	algorithmSetting(call.Bcast),
	algorithmSetting(call.Allgather),
	algorithmSetting(call.ReduceScatter),
	{Linear, JobWide, "off", false, "`on` makes every collective `linear`, for profiling or simulating a program.",
		onOff(func(v *Values) *bool { return &v.Linear })},
	{Reproducible, JobWide, "off", false, "`on` gives sums whose bits depend only on the inputs and the number of ranks.",
		onOff(func(v *Values) *bool { return &v.Reproducible })},
	{MPI, JobWide, "auto", true, "What the preloaded library serves: `auto` where it is faster, `all` that it can, or `none`.",
		oneOf(func(v *Values) *string { return &v.MPI }, "auto", All, None)},
	{Small, JobWide, "auto", false, "The largest message that is piggybacked on the signature exchange, 0 to 128k.",
		orAuto(byteSize, 0, MaxSmall, func(v *Values) *int { return &v.Small })},
	{Chunk, JobWide, "auto", false, "The size of the chunks that larger messages are cut into, 64 to 1M.",
		orAuto(byteSize, MinChunk, MaxChunk, func(v *Values) *int { return &v.Chunk })},
	{Timeout, JobWide, "10m", false, "How long a call waits for a live but absent rank. `0` is for ever.",
		duration(func(v *Values) *time.Duration { return &v.Timeout })},
	{HostTimeout, JobWide, "", true, "How long a host or a link may be silent. `0` is for ever. Unset: `HIER_TIMEOUT`, or 30s under `--min-ranks`.",
		duration(func(v *Values) *time.Duration { return &v.HostTimeout })},
	{SlowRank, JobWide, "25%", false, "A rank that costs the others more of their time than this, for a minute, gets one warning. `off` gives none.",
		percentage},
	{Log, Own, "warn", false, "What is logged to standard error: `off`, `warn`, `info` or `debug`.",
		oneOf(func(v *Values) *string { return &v.Log }, "off", "warn", "info", "debug")},
	{Trace, JobWide, "", true, "A file in which all ranks record their calls, for Perfetto. It stops at 4 GiB.",
		text(func(v *Values) *string { return &v.TracePath })},
	{File, Own, "", true, "A file of `KEY=value` lines, 64 KiB at most.",
		text(func(v *Values) *string { return &v.FilePath })},
}

// Flag is the name of the setting's command-line flag.
func (s *Setting) Flag() string {
	return strings.ReplaceAll(strings.ToLower(strings.TrimPrefix(s.Name, "HIER_")), "_", "-")
}

// Find returns the setting of a name, or nil.
func Find(name string) *Setting {
	for i := range Table {
		if Table[i].Name == name {
			return &Table[i]
		}
	}
	return nil
}
