// Package agreement decides who is in the communicator that takes the place of another, in Shrink and
// Grow. It is pure: it does no I/O and reads no clock. Package control carries its messages.
//
// Each communicator has one agreement, which is one round of Paxos after another until one succeeds. The
// rounds are called ballots, and ballot b has rank b mod size as its coordinator.
//
//	report    each rank tells the coordinator that it is present, and the latest proposal that it has heard of
//	propose   once every rank has reported or has another Fate, the coordinator repeats the latest
//	          proposal, since that may have been decided; if there is none, it proposes those who reported
//	confirm   each voter tells the coordinator that it has the proposal, and is still in that ballot
//	decide    once every one of them has confirmed or has another Fate, the proposal is final
//
// A rank that gives up on the coordinator moves to the next ballot. A rank that hears of a later ballot moves to that ballot.
//
// The coordinator proposes and decides only with a quorum: a majority of the ranks that are not Dead.
// Two such majorities could be disjoint, if one side of a partition decided and then lost most of its ranks before the other side voted.
// So each rank forwards a new proposal on all its links before it confirms the proposal. And a rank counts as Dead only if
// its end is seen on those same links, after everything that it had forwarded.
//
// Other reports of a rank's end, such as the launcher's, can overtake a proposal, so they make the rank only Ended. No rank waits for an
// Ended rank, but it counts against the majority, unless no rank is Silent and so there is no partition. A decision that an Ended rank
// sent may still arrive. So a rank ignores the Decided flag from a rank that it knows to have ended, and the coordinator counts
// a confirmation only from a rank that knows of every end that the coordinator knows of.
//
// Then no two live ranks decide differently, whatever the order of deaths, delays and partitions.
package agreement
