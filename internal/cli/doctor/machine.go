// Package doctor checks what a job needs of its machines, and says how to fix what is wrong.
package doctor

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/rendezvous"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/cpulist"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/shm"
	"github.com/hiercoll/hiercoll/topo"
)

// The verdicts of a Finding.
const (
	OK   = "ok"
	Warn = "warn"
	Fail = "fail"
)

// A Finding is the result of one check.
type Finding struct {
	Check   string `json:"check"`
	Verdict string `json:"verdict"`
	Text    string `json:"text"`
	Fix     string `json:"mend,omitempty"`
}

const (
	// rankBytes bounds a rank's working memory.
	rankBytes = 16 << 20
	// comfortableFiles is descriptors for a few communicators, beside one for each rank at start-up.
	comfortableFiles = 256
)

// Machine checks this machine, for a job of size ranks of which local run here.
func Machine(settings *config.Config, settingsErr error, size, local int) []Finding {
	if err := sys.Supported(); err != nil {
		return []Finding{{"system", Fail, err.Error(), "run the job on Linux"}}
	}
	return []Finding{
		checkSettings(settings, settingsErr), checkSharedMemory(settings, local), checkPidfd(),
		checkFiles(size), checkCPUs(local), checkInterfaces(settings), checkRDMA(settings), checkGPUs(settings), checkMPI(findMPILibrary()),
	}
}

func checkSettings(settings *config.Config, err error) Finding {
	switch {
	case err != nil:
		return Finding{"settings", Fail, err.Error(), "correct it; `hiercoll env` lists the settings"}
	case len(settings.Warnings) > 0:
		return Finding{"settings", Warn, strings.Join(settings.Warnings, "; "), "rename or unset it"}
	}
	return Finding{"settings", OK, "all are valid", ""}
}

func checkSharedMemory(settings *config.Config, local int) Finding {
	const check = "shared memory"
	if !settings.SHM {
		return Finding{check, Warn, config.SHM + " is off, so the ranks of a node use the network", "unset it"}
	}
	available := host.MemoryAvailable()
	if need := int64(local) * rankBytes; available < need {
		return Finding{check, Fail, fmt.Sprintf("%d MiB are available and %d ranks need up to %d", available>>20, local, need>>20),
			"free some memory, or raise the container's limit"}
	}
	fd, err := sys.NewMemfd("hiercoll-doctor", rankBytes)
	if err != nil {
		return Finding{check, Fail, err.Error(), "allow memfd_create in the seccomp profile and raise `ulimit -f`, or set HIER_SHM=off"}
	}
	memory, err := shm.Map(context.Background(), fd, rankBytes, 0, rankBytes)
	if err != nil {
		return Finding{check, Fail, err.Error(), "free some memory and raise `ulimit -v`, or set HIER_SHM=off"}
	}
	_ = memory.Unmap() // it was only a trial
	return Finding{check, OK, fmt.Sprintf("a sealed memfd can be mapped, with %d MiB available; /dev/shm is not used", available>>20), ""}
}

func checkPidfd() Finding {
	pidfd, err := sys.OwnPidfd()
	if err != nil {
		return Finding{"liveness", Warn, err.Error() + ": the death of a rank that has forked is seen only at the timeout",
			"use Linux 5.3 or later, and allow pidfd_open in the seccomp profile"}
	}
	pidfd.Close()
	return Finding{"liveness", OK, "pidfds work, so a death is seen at once", ""}
}

func checkFiles(size int) Finding {
	limit, need := sys.OpenFileLimit(), uint64(size+comfortableFiles)
	if limit < need {
		return Finding{"open files", Warn, fmt.Sprintf("the limit is %d, and a job of %d ranks should have %d", limit, size, need),
			"raise it with `ulimit -n`"}
	}
	return Finding{"open files", OK, fmt.Sprintf("the limit is %d", limit), ""}
}

func checkCPUs(local int) Finding {
	machine, err := topo.Read("/")
	if err != nil {
		return Finding{"CPUs", Warn, "the topology cannot be read, so ranks count as unbound", "mount sysfs at /sys"}
	}
	if quota := host.CPUQuota(); quota > 0 && quota < float64(local) {
		return Finding{"CPUs", Warn, fmt.Sprintf("a cgroup allows %.3g CPUs for %d ranks", quota, local), "raise the quota, or start fewer ranks"}
	}
	if local > len(machine.CPUs) {
		return Finding{"CPUs", Warn, fmt.Sprintf("%d ranks share %d CPUs", local, len(machine.CPUs)), "for speed, start a rank a core at most"}
	}
	return Finding{"CPUs", OK, fmt.Sprintf("this process may use %s of %d; kernels: %s",
		cpulist.Format(machine.Allowed), len(machine.CPUs), kernel.InstructionSet()), ""}
}

func checkInterfaces(settings *config.Config) Finding {
	const check = "interfaces"
	all, err := rendezvous.Interfaces(settings.Iface)
	switch {
	case err != nil:
		return Finding{check, Fail, err.Error(), "name one of those, or unset it"}
	case len(all) == 0:
		return Finding{check, Fail, "none is up", "run `ip link set lo up`"}
	}
	var names []string
	beyond := false
	for _, iface := range all {
		names, beyond = append(names, iface.String()), beyond || !iface.IP.IsLoopback()
	}
	if !beyond {
		return Finding{check, Warn, "there is only loopback, so a job must stay on this host", "give an interface an address"}
	}
	return Finding{check, OK, strings.Join(names, ", "), ""}
}

// Hostname names this machine, for people.
func Hostname() string {
	name, _ := os.Hostname() // it is only shown
	return name
}
