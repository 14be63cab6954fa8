package status

// A Job is what `hiercoll status --json` prints of one job. Its ranks are those of the world as it is now.
type Job struct {
	ID      string `json:"id"`
	Program string `json:"program"`
	// Group names one of PyTorch's process groups, each of which is a job here. Its ranks are then PyTorch's global ones.
	Group string `json:"group,omitempty"`
	// Straggler is the rank that holds the job up, if any. Cause says how, and Summary says all that in a sentence.
	Straggler *int   `json:"straggler"`
	Cause     Cause  `json:"cause"`
	Summary   string `json:"summary"`
	Ranks     []Rank `json:"ranks"`
}

// A Cause is a way in which a rank holds a job up.
type Cause string

// The causes.
const (
	None   Cause = "none"
	Silent Cause = "silent" // its State says why it does not answer
	Absent Cause = "absent" // others wait for it now
	Slow   Cause = "slow"   // it keeps coming last
)

// A State is what a rank is doing.
type State string

// The states.
const (
	Computing   State = "computing" // it is in no collective, and waits for no message
	InCall      State = "in call"
	Waiting     State = "waiting"
	Stopped     State = "stopped" // its host answers, and it does not
	Unreachable State = "unreachable"
	Ended       State = "ended"
	Unknown     State = "unknown" // it could not be asked
)

// HasAnswered reports whether a rank in this state has figures.
func (s State) HasAnswered() bool { return s == Computing || s == InCall || s == Waiting }

// A Rank is one row of a Job.
type Rank struct {
	Rank  int    `json:"rank"`
	ID    int    `json:"id"`
	Host  string `json:"host"`
	PID   int    `json:"pid"`
	State State  `json:"state"`

	Call         string  `json:"call"`
	Communicator string  `json:"communicator"`
	CallSeconds  float64 `json:"call_seconds"`
	WaitsFor     []int   `json:"waits_for"`

	Calls          int64   `json:"calls"`
	WaitingSeconds float64 `json:"waiting_seconds"`
	WaitingShare   float64 `json:"waiting_share"`
	// DelayedRounds counts the recent rounds in which most ranks had to wait. This rank arrived last in CameLast of them.
	CameLast      int `json:"came_last"`
	DelayedRounds int `json:"delayed_rounds"`
	// CostShare is the part of the others' recent time that they spent waiting for it.
	CostShare float64 `json:"cost_share"`

	// IsSlow says that the rank passes the thresholds in slow.go.
	IsSlow bool `json:"-"`
	// Report is nil unless the rank has answered.
	Report *Report `json:"-"`
}
