// Package agreement decides who is in the communicator that takes the place of another, in Shrink and
// Grow. It is pure: it does no I/O and reads no clock. Package control carries its messages.
//
// Each communicator has one agreement, which is one round of Paxos after another until one succeeds. The
// rounds are called ballots, and ballot b has rank b mod size as its coordinator.
//
//	report    each rank tells the coordinator that it is present, and the latest proposal that it has heard of
//	propose   once every rank has reported or has another Fate, the coordinator repeats the latest
//	          proposal, since that may have been decided; if there is none, it proposes those who reported
//	confirm   they tell it that they have heard, and are still in its ballot
//	decide    once every one of them has confirmed or has another Fate, the proposal is final
//
// A rank that gives up on the coordinator moves to the next ballot. Whoever hears of a later ballot follows it.
//
// The coordinator proposes and decides only with a quorum: a majority of the ranks that are not Dead.
// Two such majorities could be disjoint, if one side of a partition went on and then lost most of its ranks
// before the other side's turn. So each rank passes a new proposal on to all before it confirms that, and
// a rank is Dead only if the news comes the same way, behind all that it had passed on.
//
// Other news of an end, such as the launcher's, can overtake a proposal. Such a rank is only Ended. Nobody waits for
// it, but it counts against the majority unless no rank at all is Silent, when there is no other side. A decision that
// it had sent may still arrive. So a rank takes none from a rank that it knows to have ended, and a confirmation
// counts only from a rank that knows of every end that the coordinator does.
//
// Then no two live ranks decide differently, whatever the order of deaths, delays and partitions.
package agreement
