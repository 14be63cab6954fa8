package status

import (
	"fmt"
	"slices"
)

// followGroups finds the real straggler when a rank is absent from one PyTorch process group only because it waits in another.
// The groups of one program share their processes, and all use PyTorch's global ranks.
func followGroups(jobs []*Job) {
	type process struct {
		host string
		pid  int
	}
	heldUpIn := map[process]Job{}
	for _, job := range jobs {
		for _, row := range job.Ranks {
			if job.Group != "" && row.State == Waiting && (job.Cause == Absent || job.Cause == Silent) && *job.Straggler != row.Rank {
				heldUpIn[process{row.Host, row.PID}] = *job
			}
		}
	}
	for _, job := range jobs {
		for i := range job.Ranks {
			row := &job.Ranks[i]
			other, isHeldUp := heldUpIn[process{row.Host, row.PID}]
			if !isHeldUp || job.Group == "" || row.State != Computing {
				continue
			}
			there := other.Ranks[slices.IndexFunc(other.Ranks, func(r Rank) bool { return r.Host == row.Host && r.PID == row.PID })]
			row.State, row.Call, row.Communicator, row.CallSeconds, row.WaitsFor = Waiting, there.Call, there.Communicator, there.CallSeconds, there.WaitsFor
			if job.Cause == Absent && *job.Straggler == row.Rank {
				job.Straggler, job.Cause = other.Straggler, other.Cause
				job.Summary = fmt.Sprintf("%s That keeps rank %d from this group's call.", other.Summary, row.Rank)
			}
		}
	}
}
