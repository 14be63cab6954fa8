package run

import (
	"time"

	"github.com/hiercoll/hiercoll/internal/control/roster"
)

// A census is what an attempt knows of its ranks, for MinRanks. It says whether the job has finished.
//
// A rank that exits with status 0 has finished, unless the others go on without it or fail for the lack of it. Then it has left.
// Of a program that never calls Init there are no states, and every such exit counts.
type census struct {
	slots []slot   // by rank; nil until they start
	joins []string // by host: where it takes in new ranks, or "" once it has gone

	// latest is the state of the first rank to enter the latest world. IsShrinking says that any has called Shrink on that.
	latest roster.State
	jobs   map[string]bool // a program may call Init again
	blamed map[int]bool    // the IDs for the lack of which a rank of it has failed
	// isAbandoned says that one of those has exited with 0. Then the others that have done so are unlikely to have finished.
	isAbandoned bool
	// causes are the IDs that have caused a Shrink, in any world.
	causes map[int]bool
	untold []int // the IDs that have ended since takeEnds

	leavers, replaced int
	collapse          exitInfo // of the last rank that had surely joined
	collapsedAt       time.Time
}

// A slot is the place of one rank, and its present process.
type slot struct {
	exit                  *exitInfo // nil while it runs
	state                 roster.State
	hasLeft               bool
	replacedAt, stoppedAt time.Time
}

func isRunning(s *slot) bool    { return s.exit == nil }
func (s *slot) endedWell() bool { return s.exit != nil && s.exit.Status == 0 }

func (c *census) count(is func(*slot) bool) (n int) {
	for rank := range c.slots {
		if is(&c.slots[rank]) {
			n++
		}
	}
	return n
}

// record reports whether a state is news of the whole job.
func (c *census) record(rank int, state roster.State) (isNews bool) {
	before := c.latest
	c.slots[rank].state = state
	if !c.jobs[state.Job] {
		if c.jobs == nil {
			c.jobs = map[string]bool{}
		}
		c.jobs[state.Job], c.latest, c.causes, c.untold = true, roster.State{Job: state.Job, Epoch: -1}, map[int]bool{}, nil
	}
	if state.Job != c.latest.Job {
		return false
	}
	if state.Size > 0 && state.Epoch > c.latest.Epoch {
		c.latest, c.blamed, c.isAbandoned = state, map[int]bool{}, false
	}
	if state.Size > 0 && state.Epoch == c.latest.Epoch {
		c.latest.IsShrinking = c.latest.IsShrinking || state.IsShrinking
	}
	if state.IsShrinking {
		c.causes[state.Blames] = true
	}
	if state.HasEnded {
		c.untold = append(c.untold, state.ID)
	}
	return c.latest != before
}

func (c *census) noteExit(rank int, exit exitInfo) {
	s := &c.slots[rank]
	if s.exit = &exit; exit.Status != 0 && s.state.Size > 0 && c.isMember(s) {
		c.blamed[s.state.Blames] = true
	}
	c.isAbandoned = c.isAbandoned || c.count(func(s *slot) bool { return s.endedWell() && s.state.Job != "" && c.blamed[s.state.ID] }) > 0
}

// takeEnds returns the news for the ranks in Shrink, if there is any.
func (c *census) takeEnds() (ends *roster.Ends) {
	if c.latest.IsShrinking && len(c.untold) > 0 {
		ends, c.untold = &roster.Ends{Job: c.latest.Job, Epoch: c.latest.Epoch, IDs: c.untold}, nil
	}
	return ends
}

// isMember reports whether a process is in the latest world. A first one that has said nothing may have no way to.
func (c *census) isMember(s *slot) bool {
	if s.state.Job == "" {
		return s.replacedAt.IsZero() || c.latest.Job == ""
	}
	return s.state.Job == c.latest.Job && s.state.Epoch >= c.latest.Epoch
}

// hasFinishedIn reports whether the process in a slot has finished.
func (c *census) hasFinishedIn(s *slot) bool {
	isMissed := s.state.Job != "" && (c.isAbandoned || c.latest.IsShrinking && !s.state.IsShrinking)
	return s.endedWell() && !s.hasLeft && c.isMember(s) && !isMissed
}

// hasFinished reports whether enough ranks have. A job's last call can succeed on some ranks and fail on the
// rest, which then finish as a smaller world. So ranks that have left count too, once all of the latest world have finished.
func (c *census) hasFinished(minRanks int) bool {
	finished := c.count(c.hasFinishedIn)
	return minRanks > 0 && (finished >= minRanks || finished > 0 && finished == c.latest.Size && finished+c.leavers >= minRanks)
}

// mayHaveWork is false for a process that has exited, or waits for a job that has gone on without it.
func (c *census) mayHaveWork(s *slot) bool {
	return isRunning(s) && (c.isMember(s) || s.state.HasEnded)
}

// mostRanks is how many the job may yet finish with. A rank that was left out still runs, but can only be replaced.
func (c *census) mostRanks(maxReplacements int) int {
	most := c.count(isRunning) + c.count(c.hasFinishedIn)
	if c.latest.Size == 0 {
		return most
	}
	unjoined := c.count(func(s *slot) bool { return isRunning(s) && !s.replacedAt.IsZero() && s.state.Size == 0 })
	most = min(most, c.latest.Size+unjoined+maxReplacements-c.replaced)
	if c.count(func(s *slot) bool { return s.hasLeft && c.causes[s.state.ID] }) == 0 { // see hasFinished
		most += c.leavers
	}
	return most
}
