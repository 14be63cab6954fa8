package trial

import (
	"fmt"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// silenceLimit lets a network device send a lost packet twice more. It does not wait for the device to give up, which takes 30 s.
const silenceLimit = 10 * time.Second

var errNothingArrived = fmt.Errorf("check that the nodes' ports reach each other, or choose them with %s", config.RDMAPorts)

// Monitor ends a stage's wait when the call must end, or when nothing has arrived for too long from ranks that are running.
// The stage uses the child's rank numbers: its rank r is rank ranks[r] of the call c.
func Monitor(c step.Call, ranks []int) wait.Monitor { return &monitor{Call: c, ranks: ranks} }

type monitor struct {
	step.Call
	ranks      []int
	excused    time.Duration // how much of the wait was for a stopped rank
	wasStopped bool
}

func (m *monitor) Stalled(idle time.Duration, awaitedInStage []int) error {
	limit, failures := silenceLimit, m.Group().Failures
	if timeout := failures.Timeout(); timeout > 0 {
		limit = min(limit, timeout/3) // end before the ranks that have finished the stage warn or time out
	}
	m.excused = min(m.excused, idle)
	if idle-m.excused <= limit && !m.wasStopped {
		return nil
	}
	var awaited []int
	for _, rank := range awaitedInStage {
		awaited = append(awaited, m.ranks[rank])
	}
	isStopped := failures.AnySilent(m.Context(), awaited)
	if !isStopped && !m.wasStopped {
		return fmt.Errorf("nothing arrived for %v; %w", limit, errNothingArrived)
	}
	m.excused, m.wasStopped = idle, isStopped
	return m.Call.Stalled(idle, awaited) // a stopped rank is not the network's fault, so only the timeout ends the wait
}
