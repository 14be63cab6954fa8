// Package failure is the one failure model, for collectives, messages and GPU calls alike.
// It decides when a wait has lasted too long, who is to blame, and what error all ranks report.
//
// Each rank keeps a [State] for each communicator:
//
//	                a rank closes the communicator,
//	                dies, or loses its host
//	┌─────────┐ ───────────────────────────────────▶ ┌──────────┐
//	│ healthy │                                      │ degraded │  Only the calls that need
//	└─────────┘                                      └──────────┘  such a rank will fail.
//	     │      a call fails on any rank, which proposes   │
//	     │      a cause; or a link between hosts is cut    │
//	     ▼                                                 │
//	┌─────────┐ ◀──────────────────────────────────────────┘
//	│ revoked │  Waits end, except in the rounds that the failed rank had finished.
//	└─────────┘
//	     │      the lowest remaining rank picks the first cause that it hears of;
//	     │      if it is silent for the Grace period, each rank takes the best proposal that it has
//	     ▼
//	┌─────────┐
//	│ decided │  Failed calls return this cause, and so do all later ones.
//	└─────────┘
//
// So all ranks report one cause, even if several fail at once. They can differ only if the
// network splits them, or if the deciding rank dies, or continues after a stop,
// at the very moment of the decision.
//
// A timeout finds its culprit in three steps. A stalled operation reports to its [Wait] (wait.go). After the timeout,
// the Wait asks the awaited ranks whom they are waiting for, and follows the chain to a rank that waits for nobody
// or does not answer (search.go, blame.go). If a rank does not answer, the symptom gives the reason (loss.go):
//
//	its link has closed in order               the process has ended
//	its host accepts, and the process is mute  it is stopped; only HIER_TIMEOUT gives up on it
//	no answer, but a third host reaches it     the link between the two hosts is cut
//	no answer to a third host either           its host is down or cut off
//
// The last two cases are outages, which end a call only after HIER_HOST_TIMEOUT. A refusal or
// a reset counts as no answer, since a firewall can send either on the host's behalf.
//
// State, search and Classify are pure: they do no I/O and read no clock. A [Detector]
// connects them to the control plane's links.
package failure
