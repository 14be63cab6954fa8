package phrase

import (
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"
)

func TestLabelsRenumberRanksAndNothingElse(t *testing.T) {
	labels := &Labels{Ranks: []int{10, 11, 12, 13, 14, 15, 16, 17, 18, 19}, Timeout: "the group's timeout"}
	failed := Errorf("rank %d: %w", Rank(1), io.EOF)
	for _, k := range []struct {
		phrase          Phrase
		plain, labelled string
	}{
		{Of("rank %d's call, on %d ranks, had 3%%", Rank(0), 2), "rank 0's call, on 2 ranks, had 3%", "rank 10's call, on 2 ranks, had 3%"},
		{Of("aborted: %s", "a tensor of rank 2, 100%d"), "aborted: a tensor of rank 2, 100%d", "aborted: a tensor of rank 2, 100%d"},
		{Of("%v; raise %v", failed, Timeout), "rank 1: EOF; raise HIER_TIMEOUT", "rank 11: EOF; raise the group's timeout"},
		{Ranks([]int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}), "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 2 more", "ranks 10, 11, 12, 13, 14, 15, 16, 17 and 2 more"},
		{Of("GPU %d, rank %d, GPU %[1]d", 3, Rank(1)), "GPU 3, rank 1, GPU 3", "GPU 3, rank 11, GPU 3"},
		{Of("root %d is not a rank", Rank(99)), "root 99 is not a rank", "root 99 is not a rank"},
		{Ranks([]int{0, 1}).Renumber([]int{3, -1}), "ranks 3, 1 (a new one)", "ranks 13, 1 (a new one)"},
		{Of("%d: %s", Rank(2), strings.Repeat("é", 99)).Shorten(29), "2: é...", "12: é..."},
	} {
		var received Phrase
		sent, _ := json.Marshal(k.phrase)
		if err := json.Unmarshal(sent, &received); err != nil || received.String() != k.plain || labels.Text(received) != k.labelled {
			t.Errorf("%q became %q and %q (%v)", k.plain, received, labels.Text(received), err)
		}
	}
	if !errors.Is(failed, io.EOF) {
		t.Error("Errorf has lost its cause")
	}
}
